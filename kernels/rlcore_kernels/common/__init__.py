"""Kernels that the CPU and CUDA share. They are imported through those packages: see `_platform`."""
