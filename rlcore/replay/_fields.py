"""Trees of dicts and tuples, and making them fit their storage. A list is an array, not a tree."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, Shape, is_host_data, to_host

from .. import _checks
from .._primitives.take import take_rows

_MANY_ROWS = 256  # fewer do not repay an eager launch on the host
_NODES = (tuple, dict, type(None))


@dataclasses.dataclass(frozen=True)
class Field:
    """The shape and dtype of one leaf in one step."""

    shape: Shape
    dtype: str


def _like(node: Any, children: list[Any]) -> Any:
    return type(node)(*children) if hasattr(node, "_fields") else tuple(children)


def apply(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Map over the leaves of `tree` and of `others`, which have its structure. None stays None."""
    if isinstance(tree, dict):
        return {k: apply(function, tree[k], *[x[k] for x in others]) for k in tree} if tree else {}
    if not isinstance(tree, tuple):
        return None if tree is None else function(tree, *others)
    if others:
        return _like(tree, [apply(function, *nodes) for nodes in zip(tree, *others, strict=True)])
    return _like(tree, _each(function, tree))


def _each(function: Callable[..., Any], trees: Any) -> list[Any]:
    return [apply(function, x) if isinstance(x, _NODES) else function(x) for x in trees]


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, tuple | Mapping):
        children = tree if isinstance(tree, tuple) else tree.values()
        return [leaf for child in children for leaf in leaves(child)]
    return [] if tree is None else [tree]


def storable(be: Backend, fields: Any) -> Any:
    """Return `fields` in the dtypes that both NumPy and `be` have."""

    def dtype(name: str) -> str:
        return "float32" if name == "bfloat16" else be.dtype_name(be.dtype(name))

    return apply(lambda field: Field(field.shape, dtype(field.dtype)), fields)


def take(be: Backend, rows: Array, *trees: Any) -> list[Any]:
    """Return ``x[rows]`` of every leaf of each tree."""
    if be.wraps_host_memory and math.prod(rows.shape) < _MANY_ROWS:
        return _each(lambda x: be.take(x, rows), trees)
    if rows.ndim == 1:
        tables: list[Array] = []
        _each(tables.append, trees)
        taken = iter(take_rows(be, rows, *tables))
        return _each(lambda _: next(taken), trees)
    flat = take(be, be.xp.reshape(rows, (-1,)), *trees)
    return _each(lambda x: be.xp.reshape(x, (*rows.shape, *x.shape[1:])), flat)


def columns(value: Any) -> Any:
    """Turn a list of dicts into a dict of lists."""
    if type(value) is not list or not value or not isinstance(value[0], Mapping):
        return value
    if not all(isinstance(x, Mapping) and x.keys() == value[0].keys() for x in value):
        raise ValueError(
            f"the dicts in a list must all have the first one's keys, {list(value[0])}"
        )
    return {key: columns([x[key] for x in value]) for key in value[0]}


def local(be: Backend, value: Any) -> Any:
    """Detach a leaf, and bring it from any other library or device."""
    if not be.owns(value):
        if type(value) is list and value and not is_host_data(value[0]):
            items = [local(be, x) for x in value]
            return be.xp.stack([be.asarray(x) for x in items]) if be.owns(value[0]) else items
        return value if is_host_data(value) else to_host(value)
    value = be.stop_gradient(value)
    return value if be.device is None else be.move(value)


def describe(be: Backend, path: str, value: Any, lead: Shape, float_dtype: str) -> Any:
    """Return the fields that will store `value`, whose leaves have the leading axes `lead`."""
    value = columns(value)
    if isinstance(value, tuple):
        return _like(
            value, [describe(be, f"{path}[{i}]", x, lead, float_dtype) for i, x in enumerate(value)]
        )
    if isinstance(value, Mapping):
        if not all(isinstance(key, str | int) for key in value):
            raise TypeError(f"{path} must have str or int keys, got {list(value)}")
        return {k: describe(be, f"{path}[{k!r}]", value[k], lead, float_dtype) for k in value}
    owner, x = _checks.array_without_moving(be, path, local(be, value))
    if tuple(x.shape[: len(lead)]) != lead:
        raise ValueError(f"{path} must have the leading axes {lead}, got shape {tuple(x.shape)}")
    dtype = owner.dtype_name(x.dtype)
    return Field(tuple(x.shape[len(lead) :]), float_dtype if dtype == "float64" else dtype)


def _conform_leaf(be: Backend, path: str, field: Field, value: Any, lead: Shape) -> Array:
    value, dtype = local(be, value), be.dtype(field.dtype)
    if "float" in field.dtype:
        return _checks.has_shape(path, _checks.array(be, path, value, dtype), (*lead, *field.shape))
    holder, x = _checks.array_without_moving(be, path, value)
    _checks.has_shape(path, x, (*lead, *field.shape))
    if holder is be and x.dtype == dtype:
        return x
    if _checks.kind(holder, x) == "float" and 0 not in x.shape:
        raise TypeError(
            f"{path} must hold {field.dtype} as in the first step, got {x.dtype}; "
            "cast it, or give the first step as floats"
        )
    if (known := holder.known(x)) is not None:
        _checks.require(
            path, known, known.astype(np.dtype(field.dtype)) == known, f"within {field.dtype}"
        )
    return be.asarray(x, dtype)


def conform(be: Backend, path: str, fields: Any, value: Any, lead: Shape) -> Any:
    """Return `value` as detached arrays on `be` that match `fields` after the axes `lead`."""
    value = columns(value)
    if isinstance(fields, Field):
        if isinstance(value, Mapping):
            raise TypeError(f"{path} must be an array as in the first step, got a dict")
        return _conform_leaf(be, path, fields, value, lead)
    if isinstance(fields, dict):
        if not isinstance(value, Mapping) or set(value) != set(fields):
            found = list(value) if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise ValueError(f"{path} must have the first step's keys, {list(fields)}, got {found}")
        return {k: conform(be, f"{path}[{k!r}]", fields[k], value[k], lead) for k in fields}
    if not isinstance(value, tuple) or len(value) != len(fields):
        found = str(len(value)) if isinstance(value, tuple) else f"a {type(value).__name__}"
        raise ValueError(
            f"{path} must be a tuple of {len(fields)} as in the first step, got {found}"
        )
    pairs = enumerate(zip(fields, value, strict=True))
    return _like(fields, [conform(be, f"{path}[{i}]", f, x, lead) for i, (f, x) in pairs])
