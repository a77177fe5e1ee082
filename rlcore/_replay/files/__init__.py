"""Saved buffers: their format, its validation, and replacing a file safely."""

from .atomic import locked, replacing
from .format import SavedBuffer, read_manifest, reading, write_buffer

__all__ = ["SavedBuffer", "locked", "read_manifest", "reading", "replacing", "write_buffer"]
