"""Portable definitions of the primitives. Each has a kernel of the same name in `rlcore_kernels`."""
