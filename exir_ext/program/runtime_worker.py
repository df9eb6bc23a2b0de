"""The child process of a `RuntimeProcess`.

It must import nothing heavy before it has loaded the libraries of `Runtime.preload`.
"""

import ctypes
import gc
import os
import pickle
import pkgutil
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import first_line
from ptekit.exir_ext.patches.lazy_imports import defer_exir
from ptekit.exir_ext.program.dlpack import AsBfloat16
from ptekit.exir_ext.running import CallResult, Runtime, RuntimeRequest

# The `memory_id` of a method's activations. ExecuTorch puts state that methods share in another.
_ACTIVATIONS_MEMORY_ID = 1


def main() -> None:
    requests = os.fdopen(0, "rb")
    replies = os.fdopen(os.dup(1), "wb")
    # Whatever libraries print goes to the log, so that it cannot corrupt the replies.
    os.dup2(2, 1)
    # Ctrl-C reaches the whole process group, also while the parent is doing something else and carries on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Most objects here come from importing PyTorch and never die, so frequent collections would be wasted.
    gc.set_threshold(200_000)
    defer_exir()
    runtimes: list[Runtime] = pickle.load(requests)
    for number, library in enumerate(library for runtime in runtimes for library in runtime.preload):
        path = Path(tempfile.gettempdir(), f"preload-{os.getpid()}-{number}.so")
        path.write_bytes(library)
        ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)

    def send(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    loaded: dict[Path, _Program] = {}
    while requests.peek(1):
        try:
            request: RuntimeRequest = pickle.load(requests)
            # Programs are unloaded first, or the next one would share what a runtime keeps by name.
            for path in list(loaded):
                if not _stays_loaded(path, request):
                    del loaded[path]
            outcomes = _serve(request, runtimes, loaded, send)
        except Exception as error:
            send(first_line(error))
        else:
            send(outcomes)
    # The runtime's static destructors race with the driver's.
    os._exit(0)


def _stays_loaded(path: Path, request: RuntimeRequest) -> bool:
    if path == request.program:
        return request.keeps_loaded and not request.reloads
    return request.keeps_others


class _Program:
    """A loaded program, whose methods do not overwrite one another's state.

    The Python binding gives the same planned memory to all of a program's methods that have none on a device.
    An app's `Module` gives each method its own. So if state lies in that memory, the file is loaded once for
    each method.
    """

    def __init__(self, core: Any, request: RuntimeRequest) -> None:
        self._path = request.program
        self._load = partial(
            core.load_program, request.program, data_path=request.data, enable_etdump=request.traces
        )
        self.first = self._load()
        # Maps each method that has been called to the loaded copy of the file that runs it.
        self._instance_by_method: dict[str, Any] = {}

    def method(self, name: str) -> Any:
        if name not in self._instance_by_method:
            needs_new_instance = self._instance_by_method and self._needs_own_memory(name)
            self._instance_by_method[name] = self._load() if needs_new_instance else self.first
        return self._instance_by_method[name].load_method(name)

    def _needs_own_memory(self, name: str) -> bool:
        from ptekit.exir_ext.pte.files import PteFile
        from ptekit.exir_ext.pte.state import host_state

        plans = {plan.name: plan for plan in PteFile.open(self._path).program.execution_plan}
        if any(buffer.device_type for buffer in plans[name].non_const_buffer_device or ()):
            return False
        state = (tensor for plan in plans.values() for tensor in host_state(plan))
        return any(tensor.allocation_info.memory_id == _ACTIVATIONS_MEMORY_ID for tensor in state)


def _serve(
    request: RuntimeRequest,
    runtimes: list[Runtime],
    loaded: dict[Path, _Program],
    send: Callable[[int], None],
) -> list[CallResult]:
    """Makes a request's calls, loading its program unless that is among the `loaded` ones."""
    program = loaded.get(request.program)
    core = None if program else _prepared_core(runtimes, request.program)
    waits = [pkgutil.resolve_name(runtime.wait) for runtime in runtimes if runtime.wait]
    launch_logs = [
        pkgutil.resolve_name(runtime.take_launches) for runtime in runtimes if runtime.take_launches
    ]
    start = time.perf_counter()
    program = program or _Program(core, request)
    # The program is stored before the calls, since it must stay loaded even if a call is rejected.
    if request.keeps_loaded:
        loaded[request.program] = program
    outcomes = []
    for number, (name, inputs) in enumerate(request.calls, start=1):
        send(number)
        method = program.method(name)
        load_seconds = time.perf_counter() - start
        outputs, seconds = _call(method, inputs, waits)
        launches = [launch for take_launches in launch_logs for launch in take_launches()]
        outcomes.append(
            CallResult(outputs if request.returns_outputs else [], seconds, load_seconds, launches)
        )
        start = time.perf_counter()
    if request.etdump:
        program.first.write_etdump_result_to_file(str(request.etdump), None)
    return outcomes


def _prepared_core(runtimes: list[Runtime], path: Path) -> Any:
    """Prepares each runtime for a program, and returns ExecuTorch's runtime with their backends loaded."""
    for runtime in runtimes:
        if runtime.prepare:
            pkgutil.resolve_name(runtime.prepare)(path)
    import executorch.runtime

    core = executorch.runtime.Runtime.get()
    # This import registers the quantized kernels with the core.
    import_module("executorch.kernels.quantized")
    for library in (library for runtime in runtimes for library in runtime.libraries):
        # Loading a library registers its backend with the core.
        ctypes.CDLL(library)
    for runtime in runtimes:
        for delegate_id, options in runtime.options.items():
            core.backend_registry.set_option(delegate_id, dict(options))
    return core


def _call(method: Any, inputs: Sequence[Any], waits: list[Callable[[], None]]) -> tuple[list[Any], float]:
    """Returns a call's outputs and its time in seconds. Inputs go to the device that the method wants."""
    import torch
    from executorch.runtime import ExecuTorchResult

    def on_input_device(position: int, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        device = method.metadata.input_tensor_meta(position).device()
        if device == "cpu":
            return value
        index = int(device.partition(":")[2] or 0)
        if value.dtype == torch.bfloat16:
            return AsBfloat16(ExecuTorchResult.from_host(value.contiguous().view(torch.int16).numpy(), index))
        return ExecuTorchResult.from_host(value.contiguous().numpy(force=True), index)

    def on_host(value: Any) -> Any:
        if isinstance(value, ExecuTorchResult):
            return torch.utils.dlpack.from_dlpack(value.to_host()).clone()
        return value.cpu().clone() if torch.is_tensor(value) else value

    arguments = [on_input_device(position, value) for position, value in enumerate(inputs)]
    start = time.perf_counter()
    outputs = method.execute(arguments)
    for wait in waits:
        wait()
    seconds = time.perf_counter() - start
    return list(map(on_host, outputs)), seconds


if __name__ == "__main__":
    main()
