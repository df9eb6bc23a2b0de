"""What a command shows while it works: progress on a terminal, and nothing from the libraries beneath."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress

from rich.console import Console
from rich.text import Text

from ptekit.exir_ext.channels import announce, forewarn, stream


@contextmanager
def reserving_stdout() -> Iterator[None]:
    """Only `sys.stdout`, and only during the block, reaches the process's standard output.

    What native code, child processes and exit handlers write there goes to standard error, for good.
    """
    if not (sys.stdout and sys.stderr):
        # The process was started with one of them closed.
        yield
        return
    reserved = os.fdopen(
        os.dup(sys.stdout.fileno()), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors
    )
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        with redirect_stdout(reserved):
            yield
    finally:
        # Its reader may have gone.
        with suppress(BrokenPipeError):
            reserved.close()


@contextmanager
def working(*, debug: bool, streams: bool = True) -> Iterator[None]:
    output, spinner = sys.stdout, None

    def show(text: str) -> None:
        if spinner:
            spinner.stop()
        print("\t".join(map(printable, text.split("\t"))), end="", file=output, flush=True)

    with ExitStack() as stack:
        console = Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)
        stack.enter_context(forewarn.listening(console.print))
        stack.enter_context(stream.listening(show if streams else None))
        if sys.stderr.isatty():
            spinner = status = stack.enter_context(console.status("importing PyTorch"))
            stack.enter_context(announce.listening(lambda text: status.update(Text(printable(text)))))
        # Standard output is for the result alone, whatever the model's own code prints.
        stack.enter_context(redirect_stdout(sys.stderr))
        if not debug:
            # Libraries use warnings, logs, progress bars and plain prints. All of them end up here.
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield


def printable(text: str) -> str:
    """A name from a file must not steer the terminal, and a path need not be UTF-8."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
