"""A buffer's options as its attributes."""

import warnings
from typing import Any

import numpy as np


class FixedOption:
    """A read-only attribute for an option. Assigning another value raises, as it has no effect.

    A user's subclass may have an attribute of its own by the same name. There the assignment goes
    through, with a warning that the option has not changed.
    """

    def __init__(self, doc: str) -> None:
        self.__doc__ = doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        if buffer is None:
            return self
        own = vars(buffer)
        return own[self._name] if self._name in own else buffer._fixed_option(self._name)

    def __set__(self, buffer: Any, value: Any) -> None:
        name = self._name
        if hasattr(buffer, "_draw_stream") and not np.array_equal(
            value, buffer._fixed_option(name)
        ):
            message = f"{name} is fixed when a buffer is made; pass it to the constructor"
            if type(buffer).__module__.startswith("rlcore."):
                raise AttributeError(message)
            warnings.warn(f"{message}. This assignment does not change it.", stacklevel=2)
        vars(buffer)[name] = value
