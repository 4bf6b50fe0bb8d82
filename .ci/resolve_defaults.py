"""A Griffe extension that shows a default such as `DEFAULTS.radius` as its value on the API page."""

import inspect
from pkgutil import resolve_name

import griffe


class ResolveDefaults(griffe.Extension):
    def on_function(self, *, func, **kwargs):
        parameters = [parameter for parameter in func.parameters if "DEFAULTS." in str(parameter.default)]
        if not parameters:
            return
        signature = inspect.signature(resolve_name(func.path))
        for parameter in parameters:
            parameter.default = repr(signature.parameters[parameter.name].default)
