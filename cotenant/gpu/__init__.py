"""The one layer that calls the CUDA driver and compilers."""
