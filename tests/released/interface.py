"""Lists the public interface. Run this at a release, and keep what it prints as `interface.json`."""

import dataclasses
import inspect
import json
import pkgutil
import re
import tempfile
from importlib import import_module
from pathlib import Path

import click

import ptekit
import ptekit.exir_ext
from ptekit.frontend.cli import commands
from ptekit.frontend.discovery import backend_names, load_backend
from ptekit.tests.released import models

# No `__all__` names these, but public functions return them.
RETURNED = [
    "ptekit.frontend.inspection:Inspection",
    "ptekit.frontend.verification:Verification",
    "ptekit.backends.vulkan.reference:run_payload",
]


def python_names():
    """From each name to its parameters, or to None if it takes none that can be told."""
    packages = pkgutil.iter_modules(ptekit.exir_ext.__path__, "ptekit.exir_ext.")
    modules = ["ptekit", "ptekit.exir_ext.backend", *(each.name for each in packages if each.ispkg)]
    modules += [f"ptekit.backends.{name}" for name in backend_names()]
    names = [
        f"{module}:{name}" for module in modules for name in getattr(import_module(module), "__all__", ())
    ]
    found = {}
    for name in [*names, *RETURNED, "ptekit:__version__"]:
        found[name] = _parameters(value := pkgutil.resolve_name(name))
        if isinstance(value, type):
            found |= {
                f"{name}.{member}": _parameters(getattr(value, member, None)) for member in _members(value)
            }
    return found


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ptekit")]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return sorted(
        name for name in {*fields, *(name for base in ours for name in vars(base))} if name[0] != "_"
    )


def _parameters(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[each.name, each.kind.name, _default(each.default)] for each in parameters]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, bool | int | float | str | None) else "given"


def flags(command=commands, path="ptekit"):
    found = [f"{path} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts)]
    for name, child in command.commands.items() if isinstance(command, click.Group) else ():
        found += [f"{path} {name}", *flags(child, f"{path} {name}")]
    return found


def options():
    return [
        f"{name} {field.name}"
        for name in backend_names()
        for field in dataclasses.fields(load_backend(name).options)
    ]


def json_keys():
    model, inputs = models.counter()
    lowered = ptekit.lower(model, inputs, options={"force_fp16": True, "operator_blocklist": "aten.cumsum"})
    with tempfile.TemporaryDirectory() as scratch:
        (path,) = lowered.save(Path(scratch, "m.pte"))
        results = {
            "report": lowered.report,
            "inspect": ptekit.inspect(path),
            "verify": ptekit.verify(path, model, inputs),
        }
    return sorted({key for name, result in results.items() for key in _paths(name, result.as_dict())})


def _paths(path, value):
    yield path
    # The keys of these are the model's own.
    if isinstance(value, dict) and not path.endswith(("operators", "layouts", "sizes", "approximations")):
        yield from (found for key, item in value.items() for found in _paths(f"{path}.{key}", item))
    elif isinstance(value, list | tuple):
        yield from (found for item in value for found in _paths(f"{path}[]", item))


def bazel_rules():
    """Each macro with its parameters, and each rule with its attributes."""
    found = []
    for name in ("backend", "defs", "fixtures", "kernels", "plugin"):
        text = Path(f"tools/build/{name}.bzl").read_text()
        for macro, parameters in re.findall(r"^def ([a-z]\w*)\((.*?)\):", text, re.MULTILINE | re.DOTALL):
            found += [f"{name}.bzl {macro} {word}" for word in re.findall(r"(?:^|, )\**(\w+)", parameters)]
        for rule, body in re.findall(r"^(\w+) = rule\((.*?)^\)", text, re.MULTILINE | re.DOTALL):
            found += [f"{name}.bzl {rule} {word}" for word in re.findall(r'"([a-z]\w*)": attr', body)]
    return found


LISTS = (flags, options, json_keys, bazel_rules)

if __name__ == "__main__":
    sections = {"python_names": python_names(), **{each.__name__: dict.fromkeys(each()) for each in LISTS}}
    # A line for each entry, which `indent` would not give.
    lines = (
        f'"{section}": {{\n'
        + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        + "\n}"
        for section, entries in sections.items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
