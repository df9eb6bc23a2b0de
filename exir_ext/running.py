"""What a backend provides for running its delegates, on ExecuTorch's runtime or in Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# In a value of `Runtime.environment`, this stands for the folder that holds `Runtime.files`.
FOLDER = "<folder>"

# Takes the arguments that the runtime passes to a delegate, which are its inputs and then tensors for its
# results. Returns the results.
LoadedPayload = Callable[[Sequence[Any]], Sequence[Any]]
# Takes a payload, the named data, and the arguments of a LoadedPayload. Returns the results.
PayloadRunner = Callable[[bytes, Mapping[str, Any], Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class LoadingRunner:
    """A PayloadRunner for delegates that keep state or are slow to load. A simulation loads each once."""

    # Takes a payload and the named data, and returns the function that runs the loaded delegate.
    load: Callable[[bytes, Mapping[str, Any]], LoadedPayload]

    def __call__(
        self, payload: bytes, named_data: Mapping[str, Any], arguments: Sequence[Any]
    ) -> Sequence[Any]:
        return self.load(payload, named_data)(arguments)


@dataclass(frozen=True)
class RuntimeRequest:
    """A request to the child process that runs ExecuTorch's runtime."""

    # The path of the `.pte` file.
    program: Path
    # The path of the program's `.ptd` file, if it has one.
    data: Path | None = None
    # The calls to make, in order. Each is a method's name and the inputs for it.
    calls: Sequence[tuple[str, Sequence[Any]]] = ()
    # Whether the program stays loaded afterwards. If this is set and the program is loaded already, it is
    # reused with its state.
    keeps_loaded: bool = False
    # Whether the program is loaded afresh even if it could be reused.
    reloads: bool = False
    # Whether the other programs that are loaded stay loaded.
    keeps_others: bool = False
    # Whether the program records profiling events. It has an effect only if this request loads the program.
    traces: bool = False
    # The path to which the events that have been recorded so far are written.
    etdump: Path | None = None
    # Whether the outputs are sent back. A request that only times calls does not need them.
    returns_outputs: bool = True


@dataclass(frozen=True)
class Launch:
    """One run of a kernel on a device."""

    # The kernel's name.
    name: str
    # The number of blocks along each axis.
    grid: tuple[int, ...]
    # Whether the launch was replayed from a recording, such as a CUDA graph, and not made by host code.
    is_replayed: bool = False


@dataclass(frozen=True)
class CallResult:
    """The result of one call on ExecuTorch's runtime."""

    # The method's outputs, on the host. The list is empty if the request did not ask for them.
    outputs: list[Any]
    # The time that the call itself took.
    seconds: float
    # The time spent on loading the program and the method, which happens before a first call.
    load_seconds: float
    # The kernels that ran, in order, if the runtime has `take_launches`. If the calls just before this one
    # were rejected, whatever they launched comes first.
    launches: Sequence[Launch] = ()


@dataclass(frozen=True)
class Work:
    """The amount of work in one call of a model, as eager PyTorch does it."""

    # The number of elements that the model's operators write.
    elements: int
    # The number of multiplications in matmuls, convolutions and attention.
    multiplications: int


@dataclass(frozen=True)
class Runtime:
    """What a process that runs ExecuTorch's runtime needs in order to run a backend's delegates."""

    # The words by which reports name this runtime.
    description: str
    # The contents of the shared libraries to load before any other library.
    preload: tuple[bytes, ...] = ()
    # The paths of the shared libraries to load after ExecuTorch's own.
    libraries: tuple[str, ...] = ()
    # The environment variables to set in the process.
    environment: Mapping[str, str] = field(default_factory=dict)
    # A function, named as `module:function`, that is called with each program's path before the program is
    # loaded.
    prepare: str | None = None
    # Estimates how long a call takes. Only a simulator, which is too slow for large calls, sets this.
    seconds_for: Callable[[Work], float] | None = None
    # The contents of files that the runtime needs, by name. They are written into a temporary folder, for
    # which FOLDER stands in `environment`.
    files: Mapping[str, bytes] = field(default_factory=dict)
    # A function, named as `module:function`, that waits for the device. It is needed if a call can return
    # before the device has finished.
    wait: str | None = None
    # The run-time options to set before a program is loaded, by the id of the delegate that takes them. They
    # hold for the whole process.
    options: Mapping[str, Mapping[str, bool | int | str]] = field(default_factory=dict)
    # A function, named as `module:function`, that returns each `Launch` since it was last called.
    take_launches: str | None = None


@dataclass(frozen=True)
class Replay:
    """How a backend's runtime captures a call of fixed shape and replays it, as with a CUDA graph.

    The backend's `NativeParts` must then define two more `extern "C"` functions.
    `void ptekit_enable_replay(const char* name)` is called before a program is loaded, and
    `bool ptekit_is_replaying()` says whether the delegates of that name have been captured.
    """

    # The key of the compile spec that holds a delegate's name.
    name_spec: str
    # The number of calls that run as usual before one is captured.
    warm_up_calls: int


@dataclass(frozen=True)
class NativeParts:
    """What a C++ program needs, beside ExecuTorch's core, in order to run a backend's delegates.

    A library may define two `extern "C"` functions for a bundle's runner, and either may throw a
    `std::exception`. `void ptekit_wait_for_device()` is called before a call's time is taken, and
    `const char* ptekit_device_name()` names the device in the report.
    """

    # The shared libraries to load, in this order.
    libraries: Sequence[Path] = ()
    # The source files to compile into one more library, with the headers that lie beside them.
    sources: Sequence[Path] = ()
    # Whether the libraries need those of the CPU kernels, such as their thread pool, to be loaded first.
    needs_cpu_libraries: bool = False
    # This is None unless the runtime can capture and replay a delegate's work.
    replay: Replay | None = None
