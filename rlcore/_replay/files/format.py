"""The saved form of a buffer: an uncompressed zip of `manifest.json` and one `.npy` per array.

Zip gives every member a CRC-32, and both directions stream, so neither needs a second copy of the
buffer. Only the rows in use are kept, and of the trees only the leaves.
"""

import collections
import contextlib
import functools
import json
import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from rlcore_backends import Array, Backend, trees
from rlcore_kernels.shared import HIGHEST

from ... import _checks
from ..._array_ops import cast_to
from ..._compile import consuming
from ..._primitives.tree import first_leaf, with_highest
from ..fields import numpy_dtype
from ..memory import allocate, bytes_of
from ..ring import Field, Options, State, Step, write
from ..ring.state import COUNTERS, slot_fields
from ..ring.write import Change
from ..schema import Schema
from . import validation

_FORMAT, _VERSION = "rlcore.replay", 2
_CHUNK_BYTES = 1 << 22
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


class _UnreadableError(ValueError):
    """An error whose message already names the file."""


def _encode(fields: Any) -> Any:
    """Return a tree of fields as the manifest has it."""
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
    dtype = _checks.dtype_name(node["dtype"])
    return Field(_checks.dimensions("a field's shape", list(node["shape"])), dtype)


def _spans(rows: int, dtype: Any, row_shape: tuple[int, ...]) -> Iterator[range]:
    """Split `rows` into ranges of about `_CHUNK_BYTES` each."""
    step = max(1, _CHUNK_BYTES // max(dtype.itemsize * math.prod(row_shape), 4))
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


def _tables(schema: Schema, state: State) -> Iterator[tuple[str, Array]]:
    """Yield each table with its name, in the schema's order, since JAX reorders a dict's keys."""
    steps = trees.map(lambda _, x: x, slot_fields(schema.options, schema.fields), state.steps)
    for name, part in zip(Step._fields, steps, strict=True):
        yield from ((f"{name}_{i}", x) for i, x in enumerate(trees.leaves(part)))
    yield "ids", state.ids


def _write_array(
    archive: zipfile.ZipFile, name: str, be: Backend, x: Array, rows: int, first: int = 0
) -> None:
    dtype, shape = (
        np.dtype(numpy_dtype(be.dtype_name(x.dtype))).newbyteorder("<"),
        tuple(x.shape[1:]),
    )
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": (rows, *shape)}
        np.lib.format.write_array_header_1_0(member, header)
        for span in _spans(rows, dtype, shape):
            chunk = be.to_host(x[first + span.start : first + span.stop, ...])
            member.write(np.ascontiguousarray(chunk, dtype).reshape(-1).view(np.uint8).data)


def _rows_in_use(options: Options, cursor: list[int], ids: Array) -> int:
    """Count the slots to save: those up to the cursors, or all if the ring has wrapped round."""
    reached = max(1, *[position % options.length for position in cursor]) * options.envs
    has_wrapped = (ids[reached:-1] >= 0).any() or (ids[: options.history * options.envs] >= 0).any()
    return options.slots if has_wrapped else reached


def write_buffer(
    file: IO[bytes],
    be: Backend,
    options: Options,
    settings: dict[str, Any],
    schema: Schema | None,
    state: State,
) -> None:
    """Write a buffer, which has neither schema nor state before its first step."""
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "options": options.to_dict(),
        "settings": settings,
    }
    if schema is not None:
        counters = {name: be.to_host(getattr(state, name)).tolist() for name in COUNTERS}
        if options.has_tree:
            counters["max_priority"] = float(state.tree[HIGHEST])
        rows = _rows_in_use(options, counters["cursor"], be.to_host(state.ids))
        manifest |= {"state": counters, "rows": rows, "fields": _encode(schema.fields)}
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("manifest.json"), json.dumps(manifest, indent=1))
        if schema is None:
            return
        for name, table in _tables(schema, state):
            _write_array(archive, name, be, table, rows)
        if options.has_tree:
            _write_array(archive, "priorities", be, state.tree, rows, first_leaf(options.slots))


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn any error of parsing into a `ValueError` that says the file `name` is damaged."""
    try:
        yield
    except _UnreadableError:
        raise
    except _DAMAGE as error:
        message = f"{name} is cut short, corrupt or not a saved buffer: {error}"
        raise _UnreadableError(message) from error


def read_manifest(name: object, text: bytes, format: str, version: int) -> dict[str, Any]:
    """Return a manifest of this format, up to `version`, with its "options" as `Options`."""
    with reading(name):
        manifest = json.loads(text)
        if manifest["format"] != format:
            raise ValueError(f"its format is {manifest['format']!r}, not {format!r}")
        if manifest["version"] in range(1, version + 1):
            options = Options.from_dict(manifest["options"])
            return {**manifest, "options": options, "settings": manifest["settings"]}
    raise ValueError(
        f"{name} has format version {manifest['version']}, but this rlcore reads up to {version}; "
        "upgrade rlcore"
    )


class SavedBuffer:
    """A saved buffer, open for reading. `settings` are its random stream and its beta."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        with reading(name):
            self._zip = zipfile.ZipFile(file)
            if any(member.compress_type != zipfile.ZIP_STORED for member in self._zip.infolist()):
                raise ValueError("it is compressed, so its size does not bound what it holds")
            text = self._zip.read("manifest.json")
        self._manifest = read_manifest(name, text, _FORMAT, _VERSION)
        self.options, self.settings = self._manifest["options"], self._manifest["settings"]
        self.has_steps = len(self._zip.infolist()) > 1 or "fields" in self._manifest

    def _chunks(
        self, name: str, dtype: Any, shape: tuple[int, ...] = ()
    ) -> Iterator[tuple[Array, Array]]:
        """Yield runs of slots, and the rows that the array called `name` has for them."""
        dtype = np.dtype(dtype).newbyteorder("<")
        with reading(self.name), self._zip.open(f"{name}.npy") as member:
            member.read(int.from_bytes(member.read(10)[8:], "little"))  # skip the .npy header
            for span in _spans(self._manifest["rows"], dtype, shape):
                data = member.read(len(span) * math.prod(shape) * dtype.itemsize)
                slots = np.arange(span.start, span.stop, dtype=np.int32)
                yield slots, np.frombuffer(data, dtype).reshape(len(span), *shape)
            if member.read(1):  # reaching the end also checks the CRC
                raise ValueError(f"{name} is longer than the manifest says")

    def checked_schema(self) -> Schema:
        """Check all that can be checked before any memory is allocated."""
        options, manifest = self.options, self._manifest
        with reading(self.name):
            schema = validation.check_fields(options, Step(*_decode(manifest["fields"])))
            validation.check_counters(options, manifest["state"], manifest["rows"])
            held = sum(member.file_size for member in self._zip.infolist())
            if bytes_of(slot_fields(options, schema.fields)) * max(1, manifest["rows"]) > held:
                raise ValueError("its fields are larger than its arrays")
            priorities = self._chunks("priorities", "float32")
            chunks = (
                (slots, ids, next(priorities)[1] if options.has_tree else None)
                for slots, ids in self._chunks("ids", "int32")
            )
            validation.check_slots(options, manifest["state"], chunks)
        return schema

    def load(self, be: Backend, schema: Schema, directory: Path | None) -> State:
        """Return the steps on `be`. `schema` is `checked_schema`, perhaps in narrower dtypes."""
        options, counters = self.options, self._manifest["state"]
        saved = Step(*_decode(self._manifest["fields"]))
        state = allocate(be, options, schema.fields, directory)
        _, fields, rebuild = trees.flatten(slot_fields(options, saved))
        dtypes = [numpy_dtype(field.dtype) for field in fields] + ["int32"]
        *steps, ids = [
            self._load_table(be, name, dtype, table)
            for (name, table), dtype in zip(_tables(schema, state), dtypes, strict=True)
        ]
        arrays = {k: be.asarray(counters[k], getattr(state, k).dtype) for k in COUNTERS}
        state = state._replace(steps=rebuild(steps), ids=ids, **arrays)
        if options.has_tree:
            state = state._replace(tree=with_highest(be, state.tree, counters["max_priority"]))
            for slots, values in self._chunks("priorities", "float32"):
                leaves = be.operand(slots), be.operand(values.astype("float32"))
                state = write(be, state, leaves, plan=_plan_priorities, options=options)
        return state

    @property
    def steps_held(self) -> int:
        """The most steps of any one environment."""
        return max(self._manifest["state"]["sizes"])

    def _load_table(self, be: Backend, name: str, dtype: str, table: Array) -> Array:
        narrow, fits = numpy_dtype(be.dtype_name(table.dtype)), True
        for slots, chunk in self._chunks(name, dtype, tuple(table.shape[1:])):
            values = chunk.astype(narrow)
            fits = fits and (narrow == dtype or "float" in dtype or np.array_equal(values, chunk))
            table = _set_rows(be, table, be.operand(slots), be.operand(values))
        if not fits:  # reported only now that the checksum has ruled out damage
            raise ValueError(f"{self.name} has {dtype} values beyond {narrow}; enable x64")
        return table


@consuming
def _set_rows(be: Backend, table: Array, rows: Array, values: Array) -> Array:
    return be.put(table, rows, cast_to(be, values, table.dtype))


def _plan_priorities(be: Backend, state: State, leaves: Any, *, options: Options) -> Change:
    return Change({}, priorities=leaves)
