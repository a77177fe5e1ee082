"""Every public docstring agrees with its signature, and has the parts that `help()` should show."""

import ast
import dataclasses
import inspect
import re

import pytest

import public
from table import ROWS

pytestmark = pytest.mark.quick
THINGS = dict(public.members())
CALLABLES = [path for path, thing in THINGS.items() if callable(thing)]


def sections(thing):
    """Return the parsed numpydoc sections, by kind."""
    import griffe  # which the machines that only run the GPU tests lack

    parsed = griffe.Docstring(inspect.getdoc(thing) or "").parse("numpy", warnings=False)
    return {section.kind.value: section.value for section in parsed}


def fields(thing):
    if dataclasses.is_dataclass(thing):
        return [field.name for field in dataclasses.fields(thing)]
    return list(getattr(thing, "_fields", ()))


def same_default(text, value):
    if callable(value):
        return text == value.__name__
    written = ast.literal_eval(text.replace("inf", "1e999") if isinstance(value, float) else text)
    return written == value and isinstance(written, bool) == isinstance(value, bool)


@pytest.mark.parametrize("path", CALLABLES)
def test_parameters_and_defaults_are_those_of_the_signature(path):
    thing = THINGS[path]
    found = sections(thing)
    assert "text" in found, "no summary"
    if public.is_opaque(path, thing) or (fields(thing) and "parameters" not in found):
        return  # rlcore makes these, and the next test checks their attributes
    written = {x.name.lstrip("*"): x for x in found.get("parameters", [])}
    parameters = {n: x for n, x in inspect.signature(thing).parameters.items() if n != "self"}
    if inspect.isclass(thing) and "args" in parameters:
        parameters = {}  # a base class, whose subclasses have their own
    assert sorted(written) == sorted(parameters)
    for name, parameter in parameters.items():
        assert written[name].annotation, f"{name} has no type or shape"
        assert written[name].description, f"{name} has no description"
        if parameter.default is parameter.empty:
            assert written[name].value is None, f"{name} has no default"
        else:
            assert written[name].value, f"the default of {name} is not stated"
            assert same_default(written[name].value, parameter.default), name


@pytest.mark.parametrize("path", [path for path in THINGS if path not in CALLABLES])
def test_attributes_are_described(path):
    """A property has a docstring, and any other attribute an entry in its class's docstring."""
    owner, _, name = path.rpartition(".")
    found = sections(THINGS[owner])
    listed = [*found.get("attributes", []), *found.get("parameters", [])]
    names = [entry.name for entry in listed]
    has_own_doc = name not in fields(THINGS[owner]) and hasattr(THINGS[path], "__get__")
    described = has_own_doc and THINGS[path].__doc__ != type(THINGS[path]).__doc__
    assert name in names or (described and inspect.getdoc(THINGS[path]))


@pytest.mark.parametrize("path", [x for x in CALLABLES if not inspect.isclass(THINGS[x])])
def test_what_is_returned_is_described(path):
    returns_something = inspect.signature(THINGS[path]).return_annotation not in (None, "None")
    found = sections(THINGS[path])
    results = found.get("returns", found.get("yields", []))
    assert bool(results) == returns_something
    assert all(x.name and x.annotation and x.description for x in results)


@pytest.mark.parametrize("path", [x for x in CALLABLES if x.rpartition(".")[0] not in THINGS])
def test_functions_and_classes_have_an_example(path):
    assert "examples" in sections(THINGS[path])


@pytest.mark.parametrize("path", sorted({row.public for row in ROWS if row.variables}))
def test_what_carries_gradient_is_named(path):
    """A paragraph names each argument whose derivative the table's rows test.

    What it says of them is not checked. A row may also vary the arguments of a class's methods.
    """
    owners = [f"rlcore.{path}", f"rlcore.{path.rpartition('.')[0]}"]
    things = [THINGS[owner] for owner in owners if owner in THINGS]
    paragraphs = "\n\n".join(inspect.getdoc(thing) for thing in things).split("\n\n")
    text = " ".join(x for x in paragraphs if x.startswith("Gradients:"))
    variables = {name for row in ROWS if row.public == path for name in row.variables}
    arguments = {name for thing in things for name in inspect.signature(thing).parameters}
    assert text, 'no paragraph starts with "Gradients:"'
    assert variables & arguments <= set(re.findall(r"`(\w+)`", text))
