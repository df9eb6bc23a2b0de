"""The patches around Triton's call of ptxas. Triton still chooses the flags."""

import functools
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from types import SimpleNamespace

from ptekit.exir_ext.compilers import run
from ptekit.exir_ext.patches.patch import Patch
from ptekit.exir_ext.scratch import ScratchFolder

PTXAS_PROCESS = Patch(
    "triton.backends.nvidia.compiler:subprocess",
    reason="Triton would drop ptxas's report of registers and spills, which its knob can only print, "
    "and would leave ptxas running after an interrupt.",
    reviewed="afba4d16cfd0",
)
PTXAS_FILES = Patch(
    "triton.backends.nvidia.compiler:tempfile",
    reason="Triton would leave ptxas's files in the temporary folder after a failure or an interrupt.",
    reviewed="185eb33c8964",
)

# The last output of ptxas in this thread.
PTXAS_REPORT: ContextVar[str] = ContextVar("ptxas_report")
# The options of that run which change the code, apart from the architecture.
PTXAS_OPTIONS: ContextVar[list[str]] = ContextVar("ptxas_options")


@contextmanager
def ptxas_supervised() -> Iterator[None]:
    """Makes Triton run ptxas as one of ptekit's child processes, in a scratch folder."""
    supervised_subprocess = SimpleNamespace(**vars(subprocess) | {"run": _run_ptxas})
    with ScratchFolder() as scratch:
        file_in_scratch = functools.partial(tempfile.NamedTemporaryFile, dir=scratch)
        with (
            PTXAS_PROCESS.applied(supervised_subprocess),
            PTXAS_FILES.applied(SimpleNamespace(NamedTemporaryFile=file_in_scratch)),
        ):
            yield


def _run_ptxas(command: Sequence[str], **_: object) -> None:
    PTXAS_REPORT.set(run(*command))
    # The architecture and the files come last.
    flags = takewhile(lambda word: not word.startswith("--gpu-name"), command[1:])
    PTXAS_OPTIONS.set([flag for flag in flags if flag not in ("-lineinfo", "-suppress-debug-info", "-v")])
