"""The adapter for JAX. Importing this package imports JAX."""

from .adapter import ADAPTER, JaxBackend

__all__ = ["ADAPTER", "JaxBackend"]
