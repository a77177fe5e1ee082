"""Modules that pickles of earlier releases name, and whose contents have since moved."""

import sys
import types

from . import distributed, losses
from ._replay import ring

#: By a module's released name, something that has its classes and functions as attributes.
_NEW_HOMES = {
    "rlcore._transducer": losses,
    "rlcore._transducer.losses": losses,
    "rlcore._transducer.paths": losses,
    "rlcore._transducer.pruned": losses,
    "rlcore._transducer.simple": losses,
    "rlcore._transducer.tiled": losses,
    "rlcore.distributed._shards": distributed,
    "rlcore.replay._spec": types.SimpleNamespace(Spec=ring.Options),
    "rlcore.replay._state": ring,
}


def register() -> None:
    """Make the released names importable. Unpickling imports `rlcore` first, which calls this."""
    for name, home in _NEW_HOMES.items():
        sys.modules[name] = module = types.ModuleType(name)
        vars(module).update({key: x for key, x in vars(home).items() if not key.startswith("_")})
