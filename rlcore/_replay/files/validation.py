"""Checking that a saved buffer's bookkeeping is one that writes could have left.

Checksums catch damage, but not a file that another program has edited.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rlcore_backends import Array, trees

from ... import _checks
from ..ring import Options, Step
from ..schema import Schema


def _require(condition: Any, part: str) -> None:
    if not condition:
        raise ValueError(f"its {part} do not fit the rest")


def check_fields(options: Options, fields: Step) -> Schema:
    _require(isinstance(fields.extras, dict), "extras")
    schema = Schema(options, fields.obs, fields.action, fields.extras)
    _require(
        fields == schema.fields and trees.leaves(fields) == trees.leaves(schema.fields), "fields"
    )
    return schema


def check_counters(options: Options, counters: dict[str, Any], rows: int) -> None:
    length = options.length
    most = {"cursor": options.position_period + length - 1, "sizes": length}
    for name in ("cursor", "sizes", "running", "resetting"):
        values = np.asarray(counters[name])
        _require(values.shape == (options.envs,) and values.dtype.kind in "bi", name)
        _require(((values >= 0) & (values <= most.get(name, 1))).all(), name)
    _require(not options.shares_cursor or len(set(counters["cursor"])) == 1, "cursor")
    reached = [position % length for position in counters["cursor"]]
    allowed = [n * options.envs for n in (max(reached), max(1, *reached), length)]
    _require(_checks.count("rows", rows, 0) in allowed, "rows")
    _require(_checks.count("rejected", counters["rejected"], -(2**31)) < 2**31, "rejected")
    for size, position, cursor in zip(counters["sizes"], reached, counters["cursor"], strict=True):
        _require(size <= cursor and (options.history or size in (position, length)), "sizes")
    if options.has_tree:
        _checks.number("max_priority", counters["max_priority"], 1, options.max_priority)


def check_slots(
    options: Options, counters: dict[str, Any], chunks: Iterable[tuple[Array, Array, Array]]
) -> None:
    """`chunks` has runs of slots, their ids, and their priorities or None."""
    sizes = np.zeros(options.envs, np.int64)
    for slots, ids, priorities in chunks:
        drawable = ids != -1
        in_place = (ids >= 0) & (ids < options.id_period) & (ids % options.slots == slots)
        _require((in_place | ~drawable).all(), "ids")
        sizes += np.bincount(slots[drawable] % options.envs, minlength=options.envs)
        if priorities is not None:
            most = np.where(drawable, np.float32(counters["max_priority"]), 0)
            _require(((priorities >= 0) & (priorities <= most)).all(), "priorities")
    _require(sizes.tolist() == counters["sizes"], "ids")
