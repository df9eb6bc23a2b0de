"""`ptekit.load`: a `.pte` that is called as its model was."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.forking import ProcessLock, is_forked_child
from ptekit.exir_ext.program.runtime import CallRejected, RuntimeFailure
from ptekit.exir_ext.pte.checks import check_at
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.state import host_state
from ptekit.frontend.discovery import backend_for
from ptekit.frontend.execution.arguments import checked_inputs, flatten_arguments
from ptekit.frontend.execution.positions import Positions
from ptekit.frontend.execution.runner import Loaded, Runner
from ptekit.frontend.execution.snapshot import Snapshot
from ptekit.frontend.records.contents import Delegate, Method
from ptekit.frontend.records.reader import Records
from ptekit.frontend.records.signature import Signature


class InvalidInput(CallRejected, UsageError):
    """One of the file's own checks refused a call."""


class Program:
    """It keeps its state between calls. The runtime is in a child process, so a crash there is an error.

    It runs a private copy of the file, and threads that call it take turns.
    """

    def __init__(self, path: str | os.PathLike[str], data: str | os.PathLike[str] | None = None) -> None:
        resources = ExitStack()
        self._close = weakref.finalize(self, resources.close)
        self.snapshot = Snapshot(path, data)
        resources.callback(self.snapshot.close)
        self.path = Path(path).absolute()
        self.data = self.snapshot.original_data and self.snapshot.original_data.absolute()
        self.inspection = self.snapshot.inspection
        self._file: PteFile | None = PteFile.open(self.snapshot.program)
        self._labels = self.records.labels

        methods = self.inspection.methods
        self._positions = {method.name: Positions(self.records, method) for method in methods}
        self._stateful_methods = _stateful_methods(self.file, methods)
        delegates = [delegate.id for method in methods for delegate in method.delegates]
        self.runner = resources.enter_context(Runner(delegates, descriptors=self.snapshot.descriptors))

        self._loaded: Loaded | None = None
        # Whether a call may have changed state, other than a decoder's, which its positions account for.
        self._has_changed_state = False
        self._lock = ProcessLock(after_fork=self._after_fork)

    @property
    def file(self) -> PteFile:
        if self._file is None:
            raise self._closed()
        return self._file

    @property
    def records(self) -> Records:
        """What ptekit recorded in the file."""
        return Records(self.file)

    @property
    def methods(self) -> list[str]:
        return [method.name for method in self.inspection.methods]

    @property
    def labels(self) -> list[str]:
        """The names of the classes, if the file has them."""
        return list(self._labels)

    @property
    def runs_on(self) -> str:
        """The runtime, or the interpreter that stands in for it."""
        return self.runner.description

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method()(*args, **kwargs)

    def method(self, name: str | None = None) -> Callable[..., Any]:
        """By default `forward`, or the only one that computes anything."""
        method = self.inspection.method(name)
        signature = self.records.signature(method)

        def call(*args: Any, **kwargs: Any) -> Any:
            outputs = self.call_flat(method, signature, flatten_arguments(signature, args, kwargs))
            return signature.result.build(iter(outputs))

        return call

    def call_flat(self, method: Method, signature: Signature, leaves: Sequence[Any]) -> list[Any]:
        """From the leaves of the arguments to those of the result."""
        with self._lock, _on_one_thread() if is_forked_child() else nullcontext():
            if not self._close.alive:
                raise self._closed()
            outputs = self._run(method, checked_inputs(signature, leaves, method))
            # A program returns the inputs that it writes to, ahead of its results.
            count = len(outputs) - len(signature.result.paths(""))
            for at, changed in zip(signature.mutated, outputs[:count], strict=False):
                _write_back(leaves[at], changed)
            return outputs[count:]

    def reset(self) -> None:
        """Puts the state back as the file has it. That also revives a program whose runtime has crashed."""
        with self._lock:
            self._unload()
            self._has_changed_state = False

    def close(self) -> None:
        """It waits for a call that another thread is making."""
        with self._lock:
            self._unload()
            self._file = None
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, method: Method, inputs: Sequence[Any]) -> list[Any]:
        if self._loaded is None and self._has_changed_state:
            raise UsageError(
                f"the state of {self.path} stayed with the process that this one was forked from: "
                "call reset() to start from the file's"
            )
        positions = self._positions[method.name]
        with positions.advancing(inputs):
            if self._loaded is None:
                self._loaded = self.runner.keep(self.snapshot.program, self.snapshot.data)
            if method.name in self._stateful_methods and not positions.is_decoder:
                self._has_changed_state = True
            try:
                return self._loaded(method.name, inputs)
            except CallRejected as rejection:
                if check := check_at(method.checks, rejection.instruction):
                    message = f"the inputs are invalid: {method.name} requires that {check.requirement}"
                    raise InvalidInput(message, rejection.instruction) from None
                raise
            except RuntimeFailure as failure:
                if not (problems := self.inspection.delegate_problems):
                    raise
                raise RuntimeFailure(f"{failure}\nThe likely cause is in {problems[0]}") from failure

    def _unload(self) -> None:
        self._loaded = None
        for positions in self._positions.values():
            positions.clear()

    def _after_fork(self) -> None:
        """The runtime's process is the parent's. An interpreter is copied, and is whole between calls."""
        if not self.runner.interprets or self._lock.was_abandoned:
            self._unload()

    def _closed(self) -> UsageError:
        return UsageError(f"{self.path} is closed: load it again")


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """OpenMP's threads do not survive a fork, and PyTorch would wait for them for ever, even to copy."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


def _stateful_methods(file: PteFile, methods: Sequence[Method]) -> set[str]:
    """The names of those whose results may depend on earlier calls."""
    on_host = {plan.name for plan in file.program.execution_plan if host_state(plan)}
    return on_host | {method.name for method in methods if any(map(_may_hold_state, method.delegates))}


def _may_hold_state(delegate: Delegate) -> bool:
    if delegate.facts and delegate.facts.has_state is not None:
        return delegate.facts.has_state
    backend = backend_for(delegate.id)
    return backend is None or backend.holds_state


def _write_back(given: torch.Tensor | np.ndarray, changed: torch.Tensor) -> None:
    if isinstance(given, np.ndarray):
        # It may have any byte order and any strides, which a tensor may not.
        np.copyto(given, changed.numpy())
    else:
        with torch.no_grad():
            given.copy_(changed)


def load(path: str | os.PathLike[str], *, data: str | os.PathLike[str] | None = None) -> Program:
    """Gives a callable with the model's own inputs and outputs. `data` is its `.ptd`, if that is elsewhere.

    It runs on the real runtime where there is one, and otherwise on the interpreter. Load only files that you
    trust: a CUDA program holds native code.
    """
    return Program(path, data)
