"""Modules that pickles of earlier releases name, and whose contents have since moved."""

import pkgutil
import sys
import types

#: By its released name, the module that now holds a module's classes and functions.
_NEW_HOMES = {
    "rlcore._transducer.losses": "rlcore.losses",
    "rlcore._transducer.paths": "rlcore.losses",
    "rlcore._transducer.pruned": "rlcore.losses",
    "rlcore._transducer.simple": "rlcore.losses",
    "rlcore._transducer.tiled": "rlcore.losses",
}


def register() -> None:
    """Make the released names importable. Unpickling imports `rlcore` first, which calls this."""
    sys.modules["rlcore._transducer"] = types.ModuleType("rlcore._transducer")
    for released, home in _NEW_HOMES.items():
        sys.modules[released] = pkgutil.resolve_name(home)
