"""Other libraries' signatures, as thin wrappers."""

from . import rlax, torchaudio

__all__ = ["rlax", "torchaudio"]
