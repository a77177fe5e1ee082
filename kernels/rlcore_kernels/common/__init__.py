"""Kernels that the CPU and CUDA share. They load through those packages: see `_platform.pyi`.

A *slope* is the derivative of an output entry with respect to its own input entry. Many kernels
write the slopes beside their values, and call them ``by_<input>``. In compiled code, ``x != x``
tests for NaN.
"""
