"""Kernels that the CPU and CUDA share. They load through those packages: see `_platform`."""
