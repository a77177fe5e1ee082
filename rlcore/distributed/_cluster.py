"""Ray itself: importing it, connecting to it, and the notes that its control service keeps."""

import os
import uuid
from typing import Any

from . import _private


def ray() -> Any:
    """Return the module, which `import rlcore` must not load."""
    try:
        import ray
    except ImportError as error:
        raise ImportError("rlcore.distributed needs Ray; run `pip install ray`") from error
    return ray


def connect() -> None:
    """Keep the current cluster, or join that of `RAY_ADDRESS`, or start one on loopback."""
    if ray().is_initialized():
        return
    if os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
        ray().init()
        return
    from unittest import mock

    with (
        mock.patch.dict(os.environ, {_private.LISTENS_EVERYWHERE_VARIABLE: "0"}),
        _private.patched(_private.LISTENS_EVERYWHERE, False),
        _private.patched(_private.START_API_SERVER, mock.Mock()),
    ):
        ray().init(address="local", include_dashboard=False)


class Notes:
    """Values that all handles and shards of one buffer share, in Ray's key-value store.

    They outlive any of those processes. "fields" has the shapes and dtypes of the first step,
    "files" the last save of each shard, and "writer i" says that a writer has started on shard `i`.
    """

    _NAMESPACE = "rlcore"

    def __init__(self) -> None:
        self._prefix = uuid.uuid4().hex

    def _call(self, function: str, name: str, *arguments: Any, **keywords: Any) -> Any:
        key = self._prefix + name
        return _private.find(function)(key, *arguments, namespace=self._NAMESPACE, **keywords)

    def get(self, name: str) -> Any:
        value = self._call(_private.KV_GET, name)
        return None if value is None else ray().cloudpickle.loads(value)

    def put(self, name: str, value: Any, *, overwrite: bool = True) -> bool:
        """Store a value, and say whether it is the first."""
        return not self._call(_private.KV_PUT, name, ray().cloudpickle.dumps(value), overwrite)

    def clear(self) -> None:
        self._call(_private.KV_DELETE, "", del_by_prefix=True)
