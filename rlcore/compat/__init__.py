"""rlcore's functions under the signatures of rlax and torchaudio, for code that calls those."""

from . import rlax, torchaudio

__all__ = ["rlax", "torchaudio"]
