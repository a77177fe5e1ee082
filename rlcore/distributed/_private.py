"""Every name of Ray's that is not public. A new version may move any of them."""

import importlib.metadata
import pkgutil
from typing import Any

#: With this False, Ray listens on loopback only. `ray.init` has no argument for that on Linux.
LISTENS_EVERYWHERE = "ray._private.ray_constants:ENABLE_RAY_CLUSTER"
#: The same switch for Ray's other processes, which read it from the environment.
LISTENS_EVERYWHERE_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
#: Even without a dashboard this starts a server, which asks cloud metadata addresses where it is.
START_API_SERVER = "ray._private.node:Node.start_api_server"
#: The key-value store of the cluster's control service.
KV_GET = "ray.experimental.internal_kv:_internal_kv_get"
KV_PUT = "ray.experimental.internal_kv:_internal_kv_put"
KV_DELETE = "ray.experimental.internal_kv:_internal_kv_del"

NAMES = (LISTENS_EVERYWHERE, START_API_SERVER, KV_GET, KV_PUT, KV_DELETE)


def find(name: str) -> Any:
    """Return one of `NAMES`, or raise an error that says what has moved."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"rlcore needs {name}, which Ray {importlib.metadata.version('ray')} does not have; "
            "upgrade rlcore, or install an earlier Ray"
        ) from error


def patched(name: str, value: Any) -> Any:
    """Return a context within which one of `NAMES` is `value`."""
    from unittest import mock  # slow to import

    find(name)
    return mock.patch(name.replace(":", "."), value)
