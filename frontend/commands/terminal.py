"""Controls what a command shows while it works: progress on a terminal, and nothing from libraries."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.status import Status
from rich.table import Table
from rich.text import Text

from ptekit.exir_ext.channels import advance, announce, ask, stream, warn_early

_SECONDS_BEFORE_AN_ESTIMATE = 2


@contextmanager
def reserving_stdout() -> Iterator[None]:
    """Reserves the process's standard output for what is written to `sys.stdout` during the block.

    What native code, child processes and exit handlers write there goes to standard error, even afterwards.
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
        # The process at the other end of a pipe may have exited.
        with suppress(BrokenPipeError):
            reserved.close()


@contextmanager
def working(*, debug: bool, streams: bool = True) -> Iterator[None]:
    """Shows progress and early warnings during the block, and hides other output unless `debug` is set.

    With `streams`, text that the command streams, such as generated tokens, is printed as it comes.
    """
    output = sys.stdout
    errors = sys.stderr
    spinner = None

    def show(text: str) -> None:
        if spinner:
            spinner.stop()
        # Tabs are kept as they are.
        escaped = "\t".join(map(printable, text.split("\t")))
        print(escaped, end="", file=output, flush=True)

    def show_question(text: str) -> None:
        if spinner:
            spinner.stop()
        print(text, end="", file=errors, flush=True)

    with ExitStack() as stack:
        stack.enter_context(ask.listening(show_question))
        console = Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)
        stack.enter_context(warn_early.listening(console.print))
        stack.enter_context(stream.listening(show if streams else None))
        if sys.stderr.isatty():
            spinner = stack.enter_context(console.status("importing PyTorch"))
            line = _StatusLine(spinner)
            stack.enter_context(announce.listening(line.show_step))
            stack.enter_context(advance.listening(line.show_progress))
        # Standard output is for the result alone, whatever the model's own code prints.
        stack.enter_context(redirect_stdout(sys.stderr))
        if not debug:
            # Libraries use warnings, logs, progress bars and plain prints. All of them end up here.
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield


def typed_lines() -> Iterator[str]:
    """Yields each line of standard input that is not blank. At a terminal, it asks for each."""
    if not sys.stdin:
        return
    show = ask if sys.stdin.isatty() else lambda _: None
    show("Type a message, or Ctrl-D to end the chat.\n> ")
    for data in sys.stdin.buffer:
        line = os.fsdecode(data).rstrip("\r\n")
        if line.strip():
            yield line
        show("> ")
    show("\n")


class _StatusLine:
    """What is shown beside the spinner: the current step, after a bar if the job knows its progress."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._step = Text()
        self._done: float | None = None
        self._job_start = 0.0

    def show_step(self, text: str) -> None:
        self._step = Text(printable(text))
        self.show_progress(self._done)

    def show_progress(self, done: float | None) -> None:
        if self._done is None:
            self._job_start = time.monotonic()
        self._done = done
        if done is None:
            self._status.update(self._step)
            return
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=1, completed=done, width=20)
        row.add_row(bar, Text(f"{done:4.0%}"), self._step, Text(self._time_left(done)))
        self._status.update(row)

    def _time_left(self, done: float) -> str:
        """Estimates the rest of the job from its pace so far, once that has shown."""
        elapsed = time.monotonic() - self._job_start
        if elapsed < _SECONDS_BEFORE_AN_ESTIMATE or not 0 < done < 1:
            return ""
        minutes, seconds = divmod(round(elapsed * (1 - done) / done), 60)
        return f"({minutes}:{seconds:02} left)"


def printable(text: str) -> str:
    """Escapes control characters, which could steer the terminal, and a path's bytes that are not UTF-8."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
