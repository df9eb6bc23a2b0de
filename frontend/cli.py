"""The `ptekit` command."""

import gc
import pkgutil
import sys
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import click

from ptekit.exir_ext.patches.lazy_imports import defer_exir
from ptekit.exir_ext.version import __version__
from ptekit.frontend.commands.result import print_json_error
from ptekit.frontend.commands.terminal import reserving_stdout
from ptekit.frontend.exiting import exiting_without_teardown

_WANTS_JSON = "ptekit.wants_json"
# The module in `commands/` and the function that define each command.
_COMMANDS = {
    "backends": "backends:backends",
    "bundle": "bundle:bundle",
    "conformance": "conformance:conformance",
    "explain": "export:explain",
    "export": "export:export",
    "inspect": "inspect:inspect",
    "kernels": "kernels:kernels",
    "manifest": "manifest:manifest",
    "new-backend": "backends:new_backend",
    "profile": "profile:profile",
    "run": "run:run",
    "tune": "tune:tune",
    "verify": "verify:verify",
}


class _ImportedOnUse(UserDict[str, Any]):
    """The commands by name. Each is imported when it is looked up, so running one imports no other."""

    def __getitem__(self, name: str) -> click.Command:
        entry = self.data[name]
        if isinstance(entry, click.Command):
            return entry
        return pkgutil.resolve_name(f"ptekit.frontend.commands.{entry}")


class _Commands(click.Group):
    """A group that prints Click's own errors as JSON, since they come before a command reads its --json."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Every argument after `--` is the name of a file.
        ctx.meta[_WANTS_JSON] = "--json" in takewhile(lambda word: word != "--", args)
        with _errors_as_json(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        with _errors_as_json(ctx):
            return super().invoke(ctx)


@contextmanager
def _errors_as_json(context: click.Context) -> Iterator[None]:
    try:
        yield
    except click.ClickException as error:
        if context.meta[_WANTS_JSON]:
            print_json_error(error.format_message())
        raise


@click.group(
    cls=_Commands,
    commands=_ImportedOnUse(_COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="ptekit")
def commands() -> None:
    """Turns PyTorch models into ExecuTorch programs (.pte) for GPU backends."""


def main() -> None:
    # Importing PyTorch makes a million lasting objects, which the collector would go over again and again.
    gc.set_threshold(200_000)
    if sys.argv[1:2] in (["backends"], ["inspect"], ["kernels"]):
        defer_exir()
    with exiting_without_teardown(), reserving_stdout():
        commands(prog_name="ptekit")
