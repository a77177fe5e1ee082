"""The saved form of a buffer: an uncompressed zip of `manifest.json` and one `.npy` per array.

Zip gives every member a CRC-32, and both directions stream, so neither needs a second copy of the
buffer. Only the rows in use are kept, and of the trees only the leaves.
"""

import contextlib
import json
import os
import struct
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from rlcore_backends import Array, Backend, host
from rlcore_kernels.shared import HIGHEST

from .._primitives import tree
from ._fields import Field, apply, leaves
from ._memory import allocate
from ._priorities import write_leaves
from ._spec import Spec
from ._state import State, Step, stored_fields
from ._store import Store

FORMAT, VERSION = "rlcore.replay", 1
_CHUNK_BYTES = 1 << 22
_SMALL = ("cursor", "sizes", "running", "resetting", "rejected")
# What zipfile raises on reading damaged bytes, depending on where they are.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    ValueError,
)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a new file that takes the place of `path` once it is whole and on the disk."""
    path = path.resolve()
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        message = f"cannot save the buffer ({error.strerror}); any earlier file is unchanged"
        raise OSError(error.errno, message, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    with contextlib.suppress(OSError):  # not every system can sync a directory
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _encode(fields: Any) -> Any:
    if isinstance(fields, Field):
        return {"shape": fields.shape, "dtype": fields.dtype}
    if isinstance(fields, dict):
        return {"dict": [[key, _encode(value)] for key, value in fields.items()]}
    return {"tuple": [_encode(value) for value in fields]}


def _decode(node: Any) -> Any:
    if "dict" in node:
        return {key: _decode(value) for key, value in node["dict"]}
    if "tuple" in node:
        return tuple(_decode(value) for value in node["tuple"])
    if np.dtype(node["dtype"]).kind not in "biuf":
        raise ValueError(f"it has the dtype {node['dtype']}")
    return Field(tuple(node["shape"]), node["dtype"])


def _spans(rows: int, row_bytes: int) -> Iterator[slice]:
    step = max(1, _CHUNK_BYTES // max(row_bytes, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _write_array(
    archive: zipfile.ZipFile, name: str, be: Backend, x: Array, rows: int, first: int = 0
) -> None:
    dtype, shape = np.dtype(be.dtype_name(x.dtype)).newbyteorder("<"), tuple(x.shape[1:])
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": (rows, *shape)}
        np.lib.format.write_array_header_1_0(member, header)
        for span in _spans(rows, dtype.itemsize * int(np.prod(shape))):
            chunk = be.to_host(x[first + span.start : first + span.stop, ...])
            member.write(np.ascontiguousarray(chunk, dtype).reshape(-1).view(np.uint8).data)


def write(file: IO[bytes], store: Store, settings: dict[str, Any]) -> None:
    be, spec, state = store.flush(), store.spec, store.state
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "options": spec.options(),
        "settings": settings,
    }
    if state is not None:
        manifest["state"] = small = {
            name: be.to_host(getattr(state, name)).tolist() for name in _SMALL
        }
        manifest["rows"] = rows = min(max(small["cursor"]), spec.length) * spec.envs
        if spec.has_tree:
            small["max_priority"] = float(state.tree[HIGHEST])
        manifest["fields"] = _encode(store.fields)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("manifest.json"), json.dumps(manifest, indent=1))
        if state is None:
            return
        for name, x in _named_arrays(store.fields, spec, state):
            _write_array(archive, name, be, x, rows)
        if spec.has_tree:
            _write_array(archive, "priorities", be, state.tree, rows, tree.first_leaf(spec.slots))


def _named_arrays(fields: Step, spec: Spec, state: State) -> Iterator[tuple[str, Array]]:
    """Yield the arrays over slots in the order of `fields`, since JAX sorts a state's dicts."""
    steps = apply(lambda _, x: x, stored_fields(spec, fields), state.steps)
    for name, node in zip(Step._fields, steps, strict=True):
        yield from ((f"{name}_{i}", x) for i, x in enumerate(leaves(node)))
    yield "ids", state.ids


class Archive:
    """A saved buffer, open for reading."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._name = name
        with self._reading():
            self._zip = zipfile.ZipFile(file)
            self._manifest = manifest = json.loads(self._zip.read("manifest.json"))
            if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
                raise ValueError("its manifest is not a buffer's")
        if manifest.get("version") != VERSION:
            raise ValueError(
                f"{name} has format version {manifest.get('version')}, but this rlcore reads up to "
                f"{VERSION}; upgrade rlcore"
            )
        self.spec, self.settings = Spec(**manifest["options"]), manifest["settings"]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise ValueError(
                f"{self._name} is cut short, corrupt or not a saved buffer: {error}"
            ) from error

    def _chunks(
        self, name: str, dtype: Any, shape: tuple[int, ...]
    ) -> Iterator[tuple[slice, Array]]:
        dtype = np.dtype(dtype).newbyteorder("<")
        row_bytes = dtype.itemsize * int(np.prod(shape))
        with self._reading(), self._zip.open(f"{name}.npy") as member:
            member.read(int.from_bytes(member.read(10)[8:], "little"))  # the manifest says as much
            for span in _spans(self._manifest["rows"], row_bytes):
                rows = span.stop - span.start
                yield (
                    span,
                    np.frombuffer(member.read(rows * row_bytes), dtype).reshape(rows, *shape),
                )
            if member.read(1):  # reaching the end also checks the CRC
                raise ValueError(f"{name} is longer than the manifest says")

    def fill(self, store: Store) -> None:
        """Give an empty store the saved steps."""
        if "fields" not in self._manifest:
            return
        spec, be = self.spec, store.place.storage
        with self._reading():
            saved = Step(*_decode(self._manifest["fields"]))
        fields = store.storable(saved)
        state = allocate(host(), spec, fields, store.directory)
        dtypes = [field.dtype for field in leaves(stored_fields(spec, saved))] + ["int32"]
        for (name, x), dtype in zip(_named_arrays(fields, spec, state), dtypes, strict=True):
            fits = True
            for span, chunk in self._chunks(name, dtype, x.shape[1:]):
                x[span] = chunk
                fits = fits and (
                    x.dtype == dtype or x.dtype.kind == "f" or np.array_equal(x[span], chunk)
                )
            if not fits:
                raise ValueError(
                    f"{self._name} has {dtype} values beyond {be.name}'s {x.dtype}; enable x64"
                )
        if spec.has_tree:
            tree.with_highest(host(), state.tree, self._manifest["state"]["max_priority"])
            for span, chunk in self._chunks("priorities", "float32", ()):
                slots = np.arange(span.start, span.stop, dtype=np.int32)
                write_leaves(host(), spec, state, slots, chunk.astype(np.float32))
        small: dict[str, Any] = {
            name: np.array(self._manifest["state"][name], getattr(state, name).dtype)
            for name in _SMALL
        }
        store.start(fields, apply(be.from_host, state._replace(**small)))
