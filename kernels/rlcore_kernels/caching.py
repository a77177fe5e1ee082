"""Keeping compiled code on disk."""

import contextlib
import functools
import hashlib
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from .private import CacheFiles, replace_cache_store


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class _FilePerSignature:
    """Stands in for numba's index and numbered files.

    With those, processes that compile two signatures at once can take the same number, and later
    load each other's code. And a file that is cut short, or a full disk, would raise from a kernel.
    """

    def __init__(self, files: CacheFiles) -> None:
        self._files = files

    def _path(self, key: Any) -> str:
        digest = hashlib.sha256(repr((numba.__version__, key)).encode()).hexdigest()
        return f"{self._files.stem}.{digest[:24]}.nbc"

    def load(self, key: Any) -> Any:
        with contextlib.suppress(Exception):  # whatever is wrong with it, compiling replaces it
            checksum, _, content = Path(self._path(key)).read_bytes().partition(b" ")
            if int(checksum) == zlib.crc32(content):
                return pickle.loads(content)
        return None

    def save(self, key: Any, data: Any) -> None:
        content = self._files.serialize(data)
        with contextlib.suppress(OSError), self._files.open_for_write(self._path(key)) as file:
            file.write(b"%d %b" % (zlib.crc32(content), content))


def cached(jit: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Return ``jit(function)``, not yet compiled, with a cache on disk if there can be one."""
    # numba names cache files after the function and watches only its own file. The digest makes a
    # change to a helper in any other file miss the cache too.
    function.__qualname__ = f"{function.__name__}_{_source_digest()}"
    try:
        dispatcher = jit(cache=True)(function)
        replace_cache_store(dispatcher, _FilePerSignature)
    except (AttributeError, OSError, RuntimeError):  # numba has changed, or nowhere is writable
        return jit()(function)
    return dispatcher
