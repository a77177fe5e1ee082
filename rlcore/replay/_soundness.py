"""Whether a saved buffer's bookkeeping is one that writes could have left.

Checksums catch damage, but not a file that another program has edited.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rlcore_backends import Array

from .. import _checks
from ._fields import leaves
from ._intake import step_of
from ._spec import Spec
from ._state import Step


def _require(sound: Any, part: str) -> None:
    if not sound:
        raise ValueError(f"its {part} do not fit the rest")


def check_fields(spec: Spec, fields: Step) -> None:
    _require(isinstance(fields.extras, dict), "extras")
    expected = step_of(spec, fields.obs, fields.action, fields.extras)
    _require(fields == expected and leaves(fields) == leaves(expected), "fields")


def check_counters(spec: Spec, small: dict[str, Any], rows: int) -> None:
    most = {"cursor": spec.period // spec.envs + spec.length - 1, "sizes": spec.length}
    for name in ("cursor", "sizes", "running", "resetting"):
        values = np.asarray(small[name])
        _require(values.shape == (spec.envs,) and values.dtype.kind in "bi", name)
        _require(((values >= 0) & (values <= most.get(name, 1))).all(), name)
    _require(
        _checks.count("rows", rows, 0) == min(max(small["cursor"]), spec.length) * spec.envs, "rows"
    )
    _require(_checks.count("rejected", small["rejected"], -(2**31)) < 2**31, "rejected")
    if spec.has_tree:
        _checks.number("max_priority", small["max_priority"], 1, spec.max_priority)
    if not spec.history:
        _require(small["sizes"] == [min(x, spec.length) for x in small["cursor"]], "sizes")


def check_slots(
    spec: Spec, small: dict[str, Any], chunks: Iterable[tuple[slice, Array, Array]]
) -> None:
    """`chunks` has spans of slots with their ids, and their priorities or None."""
    sizes = np.zeros(spec.envs, np.int64)
    for span, ids, priorities in chunks:
        slots, drawable = np.arange(span.start, span.stop), ids != -1
        _require(
            (~drawable | (ids >= 0) & (ids < spec.period) & (ids % spec.slots == slots)).all(),
            "ids",
        )
        sizes += np.bincount(slots[drawable] % spec.envs, minlength=spec.envs)
        if priorities is not None:
            most = np.where(drawable, np.float32(small["max_priority"]), 0)
            _require(((priorities >= 0) & (priorities <= most)).all(), "priorities")
    _require(sizes.tolist() == small["sizes"], "ids")
