"""`ptekit.load`, which makes a `.pte` file callable in the same way as its model."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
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
from ptekit.exir_ext.threads import single_threaded_operators
from ptekit.frontend.discovery import backend_for
from ptekit.frontend.execution.arguments import checked_inputs, flatten_arguments
from ptekit.frontend.execution.positions import positions_by_method
from ptekit.frontend.execution.runner import Loaded, Runner
from ptekit.frontend.execution.snapshot import Snapshot
from ptekit.frontend.records.contents import Delegate, Method
from ptekit.frontend.records.reader import Records
from ptekit.frontend.records.signature import Signature


class InvalidInput(CallRejected, UsageError):
    """One of the file's own checks refused a call."""


class Program:
    """A loaded `.pte` file, which keeps its state between calls.

    The runtime is in a child process, so a crash there raises an error. The program runs a private copy of
    the file, and threads that call it take turns.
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
        records = self.records
        self._labels = records.labels

        methods = self.inspection.methods
        self._positions = positions_by_method(records, methods)
        self._stateful_methods = _stateful_methods(self.file, methods)
        self.runner = resources.enter_context(Runner.of(methods, descriptors=self.snapshot.descriptors))

        self._loaded: Loaded | None = None
        # Whether a call may have changed any state but a KV cache, which `Positions` tracks.
        self._has_changed_state = False
        self._lock = ProcessLock(after_fork=self._after_fork)

    @property
    def file(self) -> PteFile:
        if self._file is None:
            raise self._closed()
        return self._file

    @property
    def records(self) -> Records:
        """The metadata that ptekit recorded in the file."""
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
        """A description of the runtime or the interpreter that runs the program."""
        return self.runner.description

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method()(*args, **kwargs)

    def method(self, name: str | None = None) -> Callable[..., Any]:
        """Returns a method as a callable. The default is `forward`, or the only method that computes."""
        method = self.inspection.method(name)
        signature = self.records.signature(method)

        def call(*args: Any, **kwargs: Any) -> Any:
            outputs = self.call_flat(method, signature, flatten_arguments(signature, args, kwargs))
            return signature.result.build(iter(outputs))

        return call

    def call_flat(self, method: Method, signature: Signature, leaves: Sequence[Any]) -> list[Any]:
        """Calls a method on the leaves of its arguments, and returns the leaves of its result."""
        with self._lock, single_threaded_operators() if is_forked_child() else nullcontext():
            if not self._close.alive:
                raise self._closed()
            outputs = self._run(method, checked_inputs(signature, leaves, method))
            # A program returns the inputs that it mutates, ahead of its results.
            mutated_count = len(outputs) - len(signature.result.paths(""))
            for position, changed in zip(signature.mutated, outputs[:mutated_count], strict=False):
                _write_back(leaves[position], changed)
            return outputs[mutated_count:]

    def reset(self) -> None:
        """Restores the initial state from the file. This also revives a program whose runtime has crashed."""
        with self._lock:
            self._unload()
            self._has_changed_state = False

    def close(self) -> None:
        """Frees the runtime and the copy of the file, after any call that another thread is making."""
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
        """Drops what a forked child cannot use.

        The runtime's process belongs to the parent. An interpreter is copied by the fork, and is consistent
        unless another thread was in the middle of a call.
        """
        if not self.runner.interprets or self._lock.was_abandoned:
            self._unload()

    def _closed(self) -> UsageError:
        return UsageError(f"{self.path} is closed: load it again")


def _stateful_methods(file: PteFile, methods: Sequence[Method]) -> set[str]:
    """Returns the names of the methods whose results may depend on earlier calls."""
    on_host = {plan.name for plan in file.program.execution_plan if host_state(plan)}
    return on_host | {method.name for method in methods if any(map(_may_hold_state, method.delegates))}


def _may_hold_state(delegate: Delegate) -> bool:
    if delegate.facts and delegate.facts.has_state is not None:
        return delegate.facts.has_state
    backend = backend_for(delegate.id)
    return backend is None or backend.holds_state


def _write_back(given: torch.Tensor | np.ndarray, changed: torch.Tensor) -> None:
    if isinstance(given, np.ndarray):
        # An array may have any byte order and any strides, so it cannot always be viewed as a tensor.
        np.copyto(given, changed.numpy())
    else:
        with torch.no_grad():
            given.copy_(changed)


def load(path: str | os.PathLike[str], *, data: str | os.PathLike[str] | None = None) -> Program:
    """Returns a callable that has the model's own inputs and outputs.

    `data` is the program's `.ptd` file, if that is not beside it. The program runs on the real runtime where
    there is one, and otherwise on the interpreter. Load only files that you trust: a CUDA program holds
    native code.
    """
    return Program(path, data)
