"""The child of a `RuntimeProcess`. It must import nothing heavy before it has loaded what comes first."""

import copy
import ctypes
import os
import pickle
import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import first_line
from ptekit.exir_ext.program.runtime import Call, Runtime


def main() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    runtimes: list[Runtime] = pickle.load(requests)
    for number, library in enumerate(library for runtime in runtimes for library in runtime.preload):
        path = Path(tempfile.gettempdir(), f"preload-{os.getpid()}-{number}.so")
        path.write_bytes(library)
        ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    while requests.peek(1):  # type: ignore[attr-defined]
        reply: object
        try:
            reply = _run(runtimes, *pickle.load(requests))
        except Exception as error:
            reply = first_line(error)
        pickle.dump(reply, replies)
        replies.flush()
    # The runtime's static destructors race with the driver's.
    os._exit(0)


def _run(runtimes: list[Runtime], path: Path, data: Path | None, calls: Sequence[Call]) -> list[Any]:
    for runtime in runtimes:
        if runtime.prepare:
            pkgutil.resolve_name(runtime.prepare)(path)
    import executorch.runtime

    core = executorch.runtime.Runtime.get()
    for library in (library for runtime in runtimes for library in runtime.libraries):
        # Loading one registers its backend with the core.
        ctypes.CDLL(library)
    program = core.load_program(path, data_path=data)
    return [copy.deepcopy(program.load_method(method).execute(inputs)) for method, inputs in calls]


if __name__ == "__main__":
    main()
