"""What a command shows while it works: progress on a terminal, and nothing from the libraries beneath."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

from rich.console import Console

from ptekit.exir_ext.channels import announce


@contextmanager
def working(*, debug: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if sys.stderr.isatty():
            spinner = stack.enter_context(Console(file=sys.stderr).status("importing PyTorch"))
            stack.enter_context(announce.listening(spinner.update))
        # Standard output is for the result alone, whatever the model's own code prints.
        stack.enter_context(redirect_stdout(sys.stderr))
        if not debug:
            # Libraries use warnings, logs, progress bars and plain prints. All of them end up here.
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield
