"""The radio's kernels beside a cuFFT baseline. `docs/kernels.md` has the method."""
