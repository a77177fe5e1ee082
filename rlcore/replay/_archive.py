"""The saved form of a buffer: an uncompressed zip of `manifest.json` and one `.npy` per array.

Zip gives every member a CRC-32, and both directions stream, so neither needs a second copy of the
buffer. Only the rows in use are kept, and of the trees only the leaves.
"""

import collections
import contextlib
import functools
import json
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rlcore_backends import Array, Backend
from rlcore_kernels.shared import HIGHEST

from .. import _checks
from .._compile import consuming
from .._primitives import tree
from . import _soundness
from ._fields import Field, apply, leaves, storable
from ._memory import allocate, bytes_of
from ._priorities import write_leaves
from ._spec import Spec, saved_spec
from ._state import State, Step, stored_fields
from ._store import Store

FORMAT, VERSION = "rlcore.replay", 1
_CHUNK_BYTES = 1 << 22
_SMALL = ("cursor", "sizes", "running", "resetting", "rejected")
# What zipfile raises on reading damaged bytes, depending on where they are.
_DAMAGE = (
    zipfile.BadZipFile,
    struct.error,
    EOFError,
    KeyError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _Unreadable(ValueError):
    """Already names the file."""


def _encode(fields: Any) -> Any:
    if isinstance(fields, Field):
        return {"shape": fields.shape, "dtype": fields.dtype}
    if isinstance(fields, dict):
        return {"dict": [[key, _encode(value)] for key, value in fields.items()]}
    names = (
        {"name": type(fields).__name__, "names": fields._fields}
        if hasattr(fields, "_fields")
        else {}
    )
    return {"tuple": [_encode(value) for value in fields], **names}


@functools.cache
def _named_tuple(name: str, *names: str) -> Any:
    """Return a stand-in for the user's class, which a file must not be able to import."""
    return collections.namedtuple(name, names, rename=True)


def _decode(node: Any) -> Any:
    if "dict" in node:
        return {key: _decode(value) for key, value in node["dict"]}
    if "tuple" in node:
        values = tuple(_decode(value) for value in node["tuple"])
        return _named_tuple(node["name"], *node["names"])(*values) if "name" in node else values
    dtype = np.dtype(_checks.dtype_name(node["dtype"])).name
    return Field(_checks.dimensions("a field's shape", list(node["shape"])), dtype)


def _spans(rows: int, row_bytes: int) -> Iterator[slice]:
    step = max(1, _CHUNK_BYTES // max(row_bytes, 4))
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


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Blame the file for whatever goes wrong."""
    try:
        yield
    except _Unreadable:
        raise
    except _DAMAGE as error:
        raise _Unreadable(f"{name} is cut short, corrupt or not a saved buffer: {error}") from error


def read_manifest(name: object, text: bytes, format: str, version: int) -> dict[str, Any]:
    """Return a manifest of this format, with a `Spec` for its options."""
    with reading(name):
        manifest = json.loads(text)
        if manifest["format"] != format:
            raise ValueError(f"its format is {manifest['format']!r}, not {format!r}")
        if manifest["version"] == version:
            options, settings = saved_spec(manifest["options"]), manifest["settings"]
            return {**manifest, "options": options, "settings": settings}
    raise ValueError(
        f"{name} has format version {manifest['version']}, but this rlcore reads up to {version}; "
        "upgrade rlcore"
    )


class Archive:
    """A saved buffer, open for reading."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        with reading(name):
            self._zip = zipfile.ZipFile(file)
            if any(member.compress_type != zipfile.ZIP_STORED for member in self._zip.infolist()):
                raise ValueError("it is compressed, so its size does not bound what it holds")
            text = self._zip.read("manifest.json")
        self._manifest = read_manifest(name, text, FORMAT, VERSION)
        self.spec, self.settings = self._manifest["options"], self._manifest["settings"]

    def _chunks(
        self, name: str, dtype: Any, shape: tuple[int, ...]
    ) -> Iterator[tuple[slice, Array]]:
        dtype = np.dtype(dtype).newbyteorder("<")
        row_bytes = dtype.itemsize * int(np.prod(shape))
        with reading(self.name), self._zip.open(f"{name}.npy") as member:
            member.read(int.from_bytes(member.read(10)[8:], "little"))  # the manifest says as much
            for span in _spans(self._manifest["rows"], row_bytes):
                rows = span.stop - span.start
                yield (
                    span,
                    np.frombuffer(member.read(rows * row_bytes), dtype).reshape(rows, *shape),
                )
            if member.read(1):  # reaching the end also checks the CRC
                raise ValueError(f"{name} is longer than the manifest says")

    def _checked_fields(self) -> Step:
        """Check all that can be checked before any room is set aside."""
        spec, manifest = self.spec, self._manifest
        with reading(self.name):
            fields, small = Step(*_decode(manifest["fields"])), manifest["state"]
            _soundness.check_fields(spec, fields)
            _soundness.check_counters(spec, small, manifest["rows"])
            held = sum(member.file_size for member in self._zip.infolist())
            if bytes_of(stored_fields(spec, fields)) * max(1, manifest["rows"]) > held:
                raise ValueError("its fields are larger than its arrays")
            priorities = self._chunks("priorities", "float32", ())
            chunks = (
                (span, ids, next(priorities)[1] if spec.has_tree else None)
                for span, ids in self._chunks("ids", "int32", ())
            )
            _soundness.check_slots(spec, small, chunks)
        return fields

    def fill(self, store: Store) -> None:
        """Give an empty store the saved steps."""
        if len(self._zip.infolist()) == 1 and "fields" not in self._manifest:
            return
        spec, be, saved = self.spec, store.place.storage, self._checked_fields()
        fields = storable(store.place.results, saved)
        state = allocate(be, spec, fields, store.directory)
        dtypes = [field.dtype for field in leaves(stored_fields(spec, saved))] + ["int32"]
        arrays = zip(_named_arrays(fields, spec, state), dtypes, strict=True)
        filled = iter([self._fill_array(be, name, dtype, x) for (name, x), dtype in arrays])
        steps = apply(lambda _: next(filled), stored_fields(spec, fields))
        state, small = state._replace(steps=steps, ids=next(filled)), self._manifest["state"]
        state = state._replace(**{k: be.asarray(small[k], getattr(state, k).dtype) for k in _SMALL})
        if spec.has_tree:
            state = state._replace(tree=tree.with_highest(be, state.tree, small["max_priority"]))
            for span, chunk in self._chunks("priorities", "float32", ()):
                state = _set_leaves(be, state, *_operands(be, span, chunk, "float32"), spec=spec)
        store.start(fields, state, max(small["cursor"]))

    def _fill_array(self, be: Backend, name: str, dtype: str, x: Array) -> Array:
        narrow, fits = be.dtype_name(x.dtype), True
        for span, chunk in self._chunks(name, dtype, tuple(x.shape[1:])):
            fits = fits and (
                narrow == dtype or "float" in dtype or np.array_equal(chunk.astype(narrow), chunk)
            )
            x = _set_rows(be, x, *_operands(be, span, chunk, narrow))
        if not fits:  # reported only now that the checksum has ruled out damage
            raise ValueError(f"{self.name} has {dtype} values beyond {narrow}; enable x64")
        return x


def _operands(be: Backend, span: slice, chunk: Array, dtype: str) -> tuple[Array, Array]:
    return be.operand(np.arange(span.start, span.stop, dtype=np.int32)), be.operand(
        chunk.astype(dtype)
    )


@consuming
def _set_rows(be: Backend, x: Array, rows: Array, values: Array) -> Array:
    return be.put(x, rows, values)


@consuming
def _set_leaves(be: Backend, state: State, slots: Array, values: Array, *, spec: Spec) -> State:
    sums, least = write_leaves(be, spec, state, slots, values)
    return state._replace(tree=sums, least=least)
