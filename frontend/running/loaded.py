"""`ptekit.load`: a `.pte` that is called as its model was."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.inspection import inspect
from ptekit.frontend.inspection.findings import Method
from ptekit.frontend.interface.images import labels_in
from ptekit.frontend.interface.signature import Signature
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.verification.runner import Loaded, Runner
from ptekit.frontend.verification.subjects import data_file


class Program:
    """It keeps its state between calls. The runtime is in a child process, so a crash there is an error."""

    def __init__(self, path: str | os.PathLike[str], data: str | os.PathLike[str] | None = None) -> None:
        self.path, self.file, self.inspection = Path(path).absolute(), PteFile.open(path), inspect(path)
        self.data = data_file(self.inspection, data)
        self.data = self.data and self.data.absolute()
        self._methods = {method.name: method for method in self.inspection.methods}
        self._task = TaskRecord.stored_in(self.file)
        resources = ExitStack()
        delegates = [delegate.id for method in self._methods.values() for delegate in method.delegates]
        self.runner = resources.enter_context(Runner(delegates))
        self._close = weakref.finalize(self, resources.close)
        self._loaded: Loaded | None = None

    @property
    def methods(self) -> list[str]:
        return list(self._methods)

    @property
    def labels(self) -> list[str]:
        """The names of the classes, if the file has them."""
        return labels_in(self.file)

    @property
    def runs_on(self) -> str:
        """The runtime, or the interpreter that stands in for it."""
        return self.runner.description

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method()(*args, **kwargs)

    def method(self, name: str | None = None) -> Callable[..., Any]:
        """By default `forward`, or the only one that computes anything."""
        method = self.inspection.method(name)
        signature = Signature.stored_in(self.file, method)

        def call(*args: Any, **kwargs: Any) -> Any:
            return signature.result.build(
                iter(self.call_flat(method, signature, signature.flatten(args, kwargs)))
            )

        return call

    def call_flat(self, method: Method, signature: Signature, leaves: Sequence[Any]) -> list[Any]:
        """From the leaves of the arguments to those of the result."""
        if not self._close.alive:
            raise UsageError(f"{self.path} is closed: load it again")
        inputs = signature.checked(leaves, method)
        self._check_position(method, inputs)
        self._loaded = self._loaded or self.runner.keep(self.path, self.data)
        outputs = self._loaded(method.name, inputs)
        # A program returns the inputs that it writes to, ahead of its results.
        count = len(outputs) - len(signature.result.paths(""))
        for at, changed in zip(signature.changed, outputs[:count], strict=False):
            with torch.no_grad():
                torch.as_tensor(leaves[at]).copy_(changed)
        return outputs[count:]

    def reset(self) -> None:
        """Puts the state back as the file has it. That also revives a program whose runtime has crashed."""
        self._loaded = None

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_position(self, method: Method, inputs: Sequence[Any]) -> None:
        """The runtime would give wrong numbers."""
        has_cache = self._task and method.name == (
            "forward" if self._task.task == "text-generation" else "decoder"
        )
        if (
            self._task
            and has_cache
            and not 0 <= (at := int(inputs[1])) <= self._task.context - inputs[0].shape[1]
        ):
            raise UsageError(
                f"{inputs[0].shape[1]} tokens at position {at} "
                f"are outside the context of {self._task.context}"
            )


def load(path: str | os.PathLike[str], *, data: str | os.PathLike[str] | None = None) -> Program:
    """Gives a callable with the model's own inputs and outputs. `data` is its `.ptd`, if that is elsewhere.

    It runs on the real runtime where there is one, and otherwise on the interpreter. Load only files that you
    trust: a CUDA program holds native code.
    """
    return Program(path, data)
