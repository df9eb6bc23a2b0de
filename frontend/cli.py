"""The `ptekit` command."""

import atexit
import gc
import os
import pkgutil
import sys
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import click

from ptekit.exir_ext.deferring import defer_exir
from ptekit.exir_ext.version import __version__
from ptekit.frontend.commands.result import print_json_error
from ptekit.frontend.commands.terminal import reserving_stdout

_WANTS_JSON = "ptekit.wants_json"
# Where each command is defined in `commands/`.
_COMMANDS = {
    "backends": "backends:backends",
    "bundle": "bundle:bundle",
    "explain": "export:explain",
    "export": "export:export",
    "inspect": "inspect:inspect",
    "kernels": "kernels:kernels",
    "new-backend": "backends:new_backend",
    "profile": "profile:profile",
    "run": "run:run",
    "tune": "tune:tune",
    "verify": "verify:verify",
}


class _ImportedOnUse(UserDict[str, Any]):
    """The commands by name. Running one imports no other."""

    def __getitem__(self, name: str) -> click.Command:
        return pkgutil.resolve_name(f"ptekit.frontend.commands.{self.data[name]}")


class _Commands(click.Group):
    """Click's own errors come before any command has read its --json, so they are printed as JSON here."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # After `--`, all are names of files.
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
        # Nor need it take them apart at the end. The other commands import Triton, which would warn of leaks.
        atexit.register(gc.freeze)
    # Registered first, so that it runs after the others, which remove temporary files.
    atexit.register(_leave_if_interrupted, statuses := list[object]())
    try:
        with reserving_stdout():
            commands(prog_name="ptekit")
    except SystemExit as leaving:
        statuses.append(leaving.code)
        raise


def _leave_if_interrupted(statuses: list[object]) -> None:
    """Taking PyTorch and a graph apart would keep the user waiting for seconds."""
    for status in statuses:
        if isinstance(status, int) and status > 128:
            os._exit(status)
