"""How a command ends: its result on standard output, an error on standard error, and an exit status."""

import json
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click

from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.frontend.signals import Stopped, stopping_by_exception
from ptekit.frontend.terminal import printable, working


@dataclass(frozen=True)
class Result:
    # For --json.
    data: Any
    text: str
    # A check can fail and still have findings to show.
    failure: PtekitError | None = None


def prints_result(command: Callable[..., Result]) -> Callable[..., None]:
    """Gives a command --json and --debug."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @click.option("--debug", is_flag=True, help="Show tracebacks, and the libraries' warnings.")
    @wraps(command)
    def run(as_json: bool, debug: bool, **arguments: Any) -> None:
        try:
            with stopping_by_exception(), working(debug=debug, streams=not as_json):
                result = command(**arguments)
        except (Exception, KeyboardInterrupt) as error:
            if debug:
                raise
            result = Result({}, "", _explained(error))
        if as_json:
            data = {**result.data, "error": str(result.failure)} if result.failure else result.data
            click.echo(json.dumps(data, indent=2, default=str))
        elif result.text:
            click.echo(printable(result.text))
        if result.failure:
            click.echo(printable(f"error: {result.failure}"), err=True)
            sys.exit(result.failure.exit_status)

    return run


class _Interrupted(PtekitError):
    def __init__(self, number: int) -> None:
        super().__init__("interrupted")
        # As a shell reports a signal.
        self.exit_status = 128 + number


def _explained(error: BaseException) -> PtekitError:
    cause: BaseException | None = error
    while cause:
        # A library may have wrapped it.
        if isinstance(cause, KeyboardInterrupt):
            return _Interrupted(cause.number if isinstance(cause, Stopped) else signal.SIGINT)
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, PtekitError):
        return error
    return PtekitError(f"ptekit did not expect this: {first_line(error)}. Add --debug for the traceback.")
