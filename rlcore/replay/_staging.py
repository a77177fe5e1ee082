"""A block of recent steps on the host, which makes one `add` cost a few copies on any backend."""

from typing import Any

import numpy as np

from rlcore_backends import Array, adapter_of, to_host

from ._fields import Field, apply, leaves
from ._memory import bytes_of
from ._spec import Spec
from ._state import Step

_MAX_ROWS, _MAX_BYTES = 256, 1 << 20
_NUMBERS = [np.dtype(code) for code in "?bhilqBHILQefd"]


def _column(block: Array) -> tuple[Array, Any, frozenset[Any], frozenset[type]]:
    """Return a block with the shape, dtypes and scalar types that it can take without any check."""
    dtypes = frozenset(
        d for d in _NUMBERS if block.dtype.kind == "f" or np.can_cast(d, block.dtype)
    )
    python = {"f": (bool, int, float), "b": (bool,)}.get(block.dtype.kind, (bool, int))
    scalars = frozenset((*python, *(d.type for d in dtypes)) if block.ndim == 1 else ())
    return block, block.shape[1:], dtypes, scalars


def _gather(fields: Any, value: Any, found: list[Any]) -> bool:
    """Append the leaves of `value` in the order of `fields`, and say whether the two agree."""
    if type(fields) is Field:
        found.append(value)
        return True
    if isinstance(fields, dict):
        agree = isinstance(value, dict) and value.keys() == fields.keys()
        return agree and all(_gather(fields[key], value[key], found) for key in fields)
    agree = isinstance(value, tuple) and len(value) == len(fields)
    return agree and all(_gather(*pair, found) for pair in zip(fields, value, strict=True))


class Staging:
    """Up to `rows` steps, of which either all or none have TD errors."""

    def __init__(self, spec: Spec, fields: Step) -> None:
        fitting = max(1, min(_MAX_ROWS, _MAX_BYTES // (bytes_of(fields) * spec.envs)))
        self.rows, self.count, self.has_errors = 1 << fitting.bit_length() - 1, 0, False
        self.steps = apply(lambda f: np.zeros((self.rows, spec.envs, *f.shape), f.dtype), fields)
        self.errors = np.zeros((self.rows, spec.envs), np.float32)
        self._fields = fields
        self._flat = type(fields.obs) is type(fields.action) is Field and not fields.extras
        self._columns = [_column(x if spec.num_envs else x[:, 0]) for x in leaves(self.steps)]
        for i in (0, 1):  # a single flag serves all environments
            place = len(leaves(fields[:4])) + i
            self._columns[place] = (*self._columns[place][:3], frozenset((bool, np.bool_)))
        self._quick = not spec.history and spec.autoreset != "same_step"

    def offer(self, step: tuple[Any, ...]) -> bool:
        """Append a step as a caller gave it, if it plainly fits. Otherwise it needs checking."""
        row = self.count
        if not self._quick or row == self.rows or (self.has_errors and row):
            return False
        values: Any = step
        if step[-1] or not self._flat:
            values = []
            if not _gather(self._fields, step, values):
                return False
        try:
            for value, (block, shape, dtypes, scalars) in zip(values, self._columns, strict=False):
                if type(value) not in scalars:
                    if type(value) is not np.ndarray:
                        if adapter_of(value) is None:
                            return False
                        value = to_host(value)
                    if value.shape != shape or value.dtype not in dtypes:
                        return False
                block[row] = value
        except (OverflowError, TypeError):
            return False
        self.count, self.has_errors = row + 1, False
        return True

    def takes(self, errors: Array) -> bool:
        return self.count == 0 or (
            self.count < self.rows and self.has_errors == (errors is not None)
        )

    def append(self, step: Step, errors: Array) -> None:
        """Append one checked step, which `takes` has agreed to."""
        for block, value in zip(leaves(self.steps), leaves(step), strict=True):
            block[self.count] = value[0]
        if errors is not None:
            self.errors[self.count] = errors[0]
        self.count, self.has_errors = self.count + 1, errors is not None
