"""Portable definitions of primitives, whose kernels have the same names in `rlcore_kernels`."""
