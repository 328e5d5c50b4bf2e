"""_core.pyi against the extension, whose signatures pybind11 puts first in each docstring."""

import ast
import re
from pathlib import Path

import weightcast as wc
from weightcast import _core


def declared(body):
    names = {}
    for node in body:
        if isinstance(node, ast.ClassDef):
            names[node.name] = declared(node.body)
        elif isinstance(node, ast.AnnAssign):
            names[node.target.id] = None
        elif isinstance(node, ast.FunctionDef):
            is_property = "property" in map(ast.unparse, node.decorator_list)
            names[node.name] = None if is_property else parameters(node.args)
    return {name: value for name, value in names.items() if not name.startswith("_")}


def parameters(arguments):
    """Those after self, with `=` after each that has a default."""
    required = len(arguments.args) - len(arguments.defaults)
    names = [it.arg + "=" * (i >= required) for i, it in enumerate(arguments.args)]
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    names += ["*"] * bool(arguments.kwonlyargs) + [it.arg + "=" * bool(on) for it, on in keywords]
    return [name for name in names if name != "self"]


def bound(scope):
    names = {}
    for name in vars(scope):
        if name.startswith("_"):
            continue
        value = getattr(scope, name)
        if isinstance(value, type):
            names[name] = bound(value)
        elif callable(value):
            found = re.findall(r"(?:\(|, )(\*|\w+(?=:))([^,]* = )?", value.__doc__.splitlines()[0])
            names[name] = [it + "=" * bool(default) for it, default in found if it != "self"]
        else:
            names[name] = None
    return names


def test_the_stub_has_the_extensions_names_and_parameters():
    stub = declared(ast.parse(Path(wc.__file__).with_name("_core.pyi").read_text()).body)
    assert stub == bound(_core)


def test_every_exported_name_exists():
    assert [name for name in wc.__all__ if not hasattr(wc, name)] == []
