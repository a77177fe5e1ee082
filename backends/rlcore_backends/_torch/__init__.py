"""The adapter for Torch. Importing this package imports Torch, but not its compiler."""

from .adapter import ADAPTER, TorchBackend

__all__ = ["ADAPTER", "TorchBackend"]
