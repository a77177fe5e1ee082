"""The former name of `_registry`. Pickles made by rlcore 0.1.0 look these functions up here."""

from ._registry import use_backend, use_kernels

__all__ = ["use_backend", "use_kernels"]
