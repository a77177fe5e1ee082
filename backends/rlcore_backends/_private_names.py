"""Looking up names that a library does not promise to keep.

`_torch/private.py` and `_jax/private.py` list those names. A name that has moved raises when it is
used, not when it is looked up, so that the calls that do not need it go on working.
"""

import pkgutil
from types import ModuleType
from typing import Any, NoReturn


class PrivateNames:
    """The private names of one library. `missing` lists those that this version lacks."""

    def __init__(self, library: ModuleType) -> None:
        self._library = library
        self.missing: list[str] = []

    def error(self, name: str) -> RuntimeError:
        """Return the error for a call that needs `name`, which has moved."""
        library, version = self._library.__name__, self._library.__version__
        return RuntimeError(
            f"rlcore needs {name}, which {library} {version} does not have; "
            f"upgrade rlcore, or install an older {library}"
        )

    def optional(self, path: str) -> Any:
        """Return the object at `path`, which is written ``module:attribute``, or else None."""
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            self.missing.append(path.replace(":", "."))
            return None

    def function(self, path: str) -> Any:
        """Return the function at `path`, or else one that raises `error`."""

        def moved(*args: Any, **kwargs: Any) -> NoReturn:
            raise self.error(path.replace(":", "."))

        return self.optional(path) or moved
