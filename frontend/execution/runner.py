"""Chooses what runs a file: ExecuTorch's runtime where it can, and otherwise the interpreters."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.program.runtime import CallRejected, RuntimeFailure, RuntimeProcess
from ptekit.exir_ext.program.simulator import SimulatedMethod
from ptekit.exir_ext.pte.files import PteFile, read_data_file
from ptekit.exir_ext.running import Runtime, Work
from ptekit.frontend.discovery import backend_for
from ptekit.frontend.records.contents import Method

if TYPE_CHECKING:
    from ptekit.exir_ext.backend import Backend

# A loaded program, which takes a method's name and its inputs, and returns its outputs.
Loaded = Callable[[str, Sequence[Any]], list[Any]]


class Runner:
    """Runs files that use the given delegates.

    With a `target`, the runtime is told that device's name and limits. `descriptors` are the file
    descriptors of any unnamed files that the runtime's process has to open. If the `methods` of a file are
    given, those that lack a runtime can be interpreted while the others use theirs.
    """

    def __init__(
        self,
        delegate_ids: Sequence[str],
        target: str | None = None,
        *,
        descriptors: Sequence[int] = (),
        methods: Sequence[Method] = (),
    ) -> None:
        backends = {name: backend_for(name) for name in delegate_ids}
        runtimes = {name: _runtime_of(backend, target) for name, backend in backends.items() if backend}
        self._interpreters = {
            name: backend.run_payload for name, backend in backends.items() if backend and backend.run_payload
        }
        self.can_interpret = self._interpreters.keys() == backends.keys()
        self._estimates: list[Callable[[Work], float]] = []
        self._process: RuntimeProcess | None = None

        lacking = [name for name, runtime in runtimes.items() if not runtime]
        missing = " or ".join(lacking)
        uses = {method.name: {delegate.id for delegate in method.delegates} for method in methods}
        # These are interpreted even if there is a runtime's process.
        self._interpreted_methods = [name for name, used in uses.items() if used.intersection(lacking)]
        can_interpret_those = all(
            uses[name] <= self._interpreters.keys() for name in self._interpreted_methods
        )
        if lacking and self.can_interpret:
            self.description = f"ptekit's interpreter, since there is no runtime for {missing} here"
        elif not lacking or (self._interpreted_methods and can_interpret_those):
            available = list(filter(None, runtimes.values()))
            self._process = RuntimeProcess(available, descriptors)
            self._estimates = [runtime.seconds_for for runtime in available if runtime.seconds_for]
            descriptions = [runtime.description for runtime in available]
            self.description = " and ".join(descriptions) or "ExecuTorch's runtime"
            if lacking:
                self.description += (
                    f", and ptekit's interpreter for {' and '.join(self._interpreted_methods)}, "
                    f"since there is no runtime for {missing} here"
                )
        else:
            uninterpretable = " and ".join(backends.keys() - self._interpreters.keys())
            raise UsageError(
                f"{uninterpretable} needs ExecuTorch's runtime, and the one here has no {missing}"
            )

    @classmethod
    def of(
        cls, methods: Sequence[Method], target: str | None = None, *, descriptors: Sequence[int] = ()
    ) -> Self:
        """Returns the runner for the methods of one file."""
        delegate_ids = [delegate.id for method in methods for delegate in method.delegates]
        return cls(delegate_ids, target, descriptors=descriptors, methods=methods)

    @property
    def interprets(self) -> bool:
        """Whether programs run in this process, and not in the runtime's."""
        return self._process is None

    @property
    def is_simulated(self) -> bool:
        return bool(self._estimates)

    @property
    def timed_process(self) -> RuntimeProcess | None:
        """The runtime's process, or None if the times would be an interpreter's or a simulator's."""
        return None if self.is_simulated or self._interpreted_methods else self._process

    def seconds_for(self, work: Work) -> float:
        """Estimates the time that the simulator takes over this much work."""
        return max(estimate(work) for estimate in self._estimates)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._process:
            self._process.close()

    def run(
        self, program: Path, data: Path | None, method: str, calls: Sequence[Sequence[Any]]
    ) -> list[list[Any]]:
        """Makes the calls in order on one loaded method, and returns the outputs of each."""
        return self.run_in_turn(program, data, [(method, inputs) for inputs in calls])

    def run_in_turn(
        self, program: Path, data: Path | None, calls: Sequence[tuple[str, Sequence[Any]]]
    ) -> list[list[Any]]:
        """Makes calls of methods that may share state, each given by its method's name and its inputs."""
        names = {method for method, _ in calls}
        if self._process and names.isdisjoint(self._interpreted_methods):
            return self._process.run(program, calls, data)
        call = self._interpreted(program, data)
        outputs = []
        for number, (method, inputs) in enumerate(calls, start=1):
            announce(f"running call {number} of {len(calls)}")
            outputs.append(call(method, inputs))
        return outputs

    def interpret(
        self, program: Path, data: Path | None, method: str, calls: Sequence[Sequence[Any]]
    ) -> Iterator[list[Any]]:
        """Makes the calls on the interpreter, and yields the outputs of each before it makes the next."""
        call = self._interpreted(program, data)
        for number, inputs in enumerate(calls, start=1):
            announce(f"running call {number} of {len(calls)}")
            yield call(method, inputs)

    def keep(self, program: Path, data: Path | None) -> Loaded:
        """Loads a program whose methods keep their state from call to call."""
        if self._process is None:
            return self._interpreted(program, data)
        on_runtime = self._process.keep(program, data)
        if not self._interpreted_methods:
            return on_runtime
        interpreted = self._interpreted(program, data)

        def call(method: str, inputs: Sequence[Any]) -> list[Any]:
            return (interpreted if method in self._interpreted_methods else on_runtime)(method, inputs)

        return call

    def _interpreted(self, program: Path, data: Path | None) -> Loaded:
        file = PteFile.open(program)
        weights = read_data_file(data) if data else None

        @cache
        def loaded(method: str) -> SimulatedMethod:
            return SimulatedMethod(file, self._interpreters, method, weights)

        def call(method: str, inputs: Sequence[Any]) -> list[Any]:
            try:
                return loaded(method)(*inputs)
            except (CallRejected, UsageError):
                raise
            except Exception as error:
                cause = error if isinstance(error, PtekitError) else first_line(error)
                raise RuntimeFailure(f"the interpreter failed: {cause}") from error

        return call


def _runtime_of(backend: "Backend", target: str | None) -> Runtime | None:
    if target and backend.targets:
        return backend.targets.runtime_as(target)
    return backend.find_runtime()
