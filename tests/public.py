"""The public names and signatures, and the manual's support table. Run this to rewrite both."""

import inspect
import re
from pathlib import Path

import rlcore
from table import ROWS

ROOT = Path(__file__).parents[1]
API, SUPPORT = ROOT / "tests" / "data" / "api.txt", ROOT / "docs" / "support.md"
_TABLE_START = "| Function |"


def _signature(function):
    signature = inspect.signature(function)
    parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def members(path="rlcore", thing=rlcore):
    """Yield the dotted path and the value of every public function, class, method and attribute."""
    if inspect.ismodule(thing):
        for name in sorted(thing.__all__):
            yield from members(f"{path}.{name}", getattr(thing, name))
        return
    yield path, thing
    for name in sorted(dir(thing)) if inspect.isclass(thing) else ():
        owner = next(x for x in thing.__mro__ if name in vars(x))
        public = name in ("__call__", "__len__") or not name.startswith("_")
        hidden = path.endswith(".State") and name != "rejected"
        if public and not hidden and owner.__module__.startswith("rlcore"):
            yield from members(f"{path}.{name}", getattr(thing, name))


def is_opaque(path, thing):
    """Say whether this is a class whose constructor is not public."""
    is_warning = inspect.isclass(thing) and issubclass(thing, Warning)
    return is_warning or path.endswith((".State", ".Replay"))


def api():
    return "".join(
        f"{path}{_signature(thing) if callable(thing) and not is_opaque(path, thing) else ''}\n"
        for path, thing in members()
    )


def support():
    """Return the page, with its table made from the rows that the tests run."""
    groups, lines = {}, [f"{_TABLE_START} Derivatives tested in | Orders |"]
    for row in ROWS:
        groups.setdefault(row.public, []).append(row)
    lines.append("|---|---|---|")
    for name, rows in groups.items():
        # In a row, a trailing underscore marks a second array: `logits_` are those of `kl(other)`.
        names = ["other" if x == "logits_" else x.rstrip("_") for r in rows for x in r.variables]
        variables = ", ".join(f"`{x}`" for x in dict.fromkeys(names))
        orders = "first, reverse mode" if any(row.first_order for row in rows) else "all"
        lines.append(f"| `{name}` | {variables} | {orders if variables else ''} |")
    return SUPPORT.read_text("utf-8").partition(_TABLE_START)[0] + "\n".join(lines) + "\n"


if __name__ == "__main__":
    API.write_text(api(), "utf-8")
    SUPPORT.write_text(support(), "utf-8")
