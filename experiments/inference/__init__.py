"""Kernels of inference beside the radio."""
