"""`ptekit backends` and `ptekit new-backend`."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ptekit.exir_ext.errors import PtekitError
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.discovery import backend_names, load_backend
from ptekit.frontend.scaffold import scaffold, scaffold_plugin


@click.command()
@prints_result
def backends() -> Result:
    """Lists each backend and its options."""
    from ptekit.exir_ext.options import as_text
    from ptekit.exir_ext.quantization.recipe import Recipe

    data: list[dict[str, Any]] = []
    lines = []
    for name in backend_names():
        try:
            backend = load_backend(name)
        except PtekitError as error:
            data.append({"name": name, "error": str(error)})
            lines.append(f"{name}: unavailable: {error}")
            continue
        options = [
            {"name": option.name, "default": option.default, "description": option.metadata["description"]}
            for option in fields(backend.options)
        ]
        data.append(
            {
                "name": backend.name,
                "delegate_id": backend.delegate_id,
                "summary": backend.summary,
                "options": options,
            }
        )
        lines.append(f"{backend.name}: {backend.summary}")
        for option in options:
            line = f"  {option['name']:<24}{option['description']}"
            if option["default"] not in (None, ()):
                line += f" (default: {as_text(option['default'])})"
            lines.append(line)
    lines.append("with --quantize, for any backend:")
    for setting in fields(Recipe):
        if setting.metadata:
            lines.append(f"  {setting.name:<24}{setting.metadata['description']}")
    return Result(data, "\n".join(lines))


@click.command("new-backend")
@click.argument("name")
@click.option(
    "--plugin", is_flag=True, help="Write NAME/, a package to install with pip. It needs no checkout."
)
@prints_result
def new_backend(name: str, plugin: bool) -> Result:
    """Writes a working backend to start from, with its C++ delegate and its tests.

    At the root of a checkout, it writes backends/NAME/.
    """
    if plugin:
        paths = scaffold_plugin(name, Path())
        advice = f"install it: pip install -e ./{name}\nthen follow {name}/README.md"
    else:
        paths = scaffold(name, Path("backends"))
        advice = f"try it: tools/bazel test //backends/{name}:all"
    lines = [*(f"wrote {path}" for path in paths), advice]
    return Result({"files": list(map(str, paths))}, "\n".join(lines))
