"""Ends a command, with its result on standard output, any error on standard error, and an exit status."""

import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click

from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.frontend.commands.terminal import printable, working
from ptekit.frontend.json_text import json_text
from ptekit.frontend.signals import Stopped, stopping_by_exception


@dataclass(frozen=True)
class Result:
    """What a command returns, for `prints_result` to print."""

    # This is printed with --json, and `text` without.
    data: Any
    text: str
    # A check can fail and still have findings to show.
    failure: PtekitError | None = None


def prints_result(command: Callable[..., Result]) -> Callable[..., None]:
    """Gives a command --json and --debug, prints its result, and turns its errors into messages."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @click.option("--debug", is_flag=True, help="Show tracebacks, and the libraries' warnings.")
    @wraps(command)
    def run(as_json: bool, debug: bool, **arguments: Any) -> None:
        try:
            with stopping_by_exception(), working(debug=debug, streams=not as_json):
                result = command(**arguments)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            result = Result(data={}, text="", failure=_as_user_error(error))
            if debug:
                if as_json:
                    print_json_error(str(result.failure))
                raise
        if as_json:
            data = {**result.data, "error": str(result.failure)} if result.failure else result.data
            click.echo(json_text(data))
        elif result.text:
            click.echo(printable(result.text))
        if result.failure:
            click.echo(printable(f"error: {result.failure}"), err=True)
            sys.exit(result.failure.exit_status)

    return run


def print_json_error(message: str) -> None:
    """Prints the JSON of a command that failed without a result."""
    click.echo(json_text({"error": message}))


class _Interrupted(PtekitError):
    def __init__(self, number: int) -> None:
        super().__init__("interrupted")
        # This is how a shell reports death by a signal.
        self.exit_status = 128 + number


def _as_user_error(error: BaseException) -> PtekitError:
    """Returns the error to report for any exception that ended a command."""
    cause: BaseException | None = error
    while cause:
        # A library may have wrapped the interrupt in an exception of its own.
        if isinstance(cause, KeyboardInterrupt):
            return _Interrupted(cause.number if isinstance(cause, Stopped) else signal.SIGINT)
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, PtekitError):
        return error
    if isinstance(error, SystemExit):
        return PtekitError(f"the model's code called sys.exit({error.code!r})")
    return PtekitError(f"ptekit did not expect this: {first_line(error)}. Add --debug for the traceback.")
