"""Show the distributions' overridable properties as attributes, not as methods."""

import griffe


class OverridableProperties(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        if any(x.callable_path.endswith(".OverridableProperty") for x in func.decorators):
            attribute = griffe.Attribute(func.name, docstring=func.docstring, lineno=func.lineno)
            func.parent.set_member(func.name, attribute)
