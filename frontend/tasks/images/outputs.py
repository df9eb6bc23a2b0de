"""A model's outputs in the form that an image processor's post-processing takes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


class NamedOutputs:
    """Stands in for one of transformers' `ModelOutput` classes. An output that it lacks is None."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self.names_read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.names_read.add(name)
        return self._tensors.get(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    @classmethod
    def read_by(
        cls, post_process: Callable[["NamedOutputs"], object], outputs: Mapping[str, Any]
    ) -> list[str]:
        """Returns the names of the tensors that a function reads, in the model's order."""
        watched = cls(outputs)
        post_process(watched)
        return [
            name for name, value in outputs.items() if name in watched.names_read and torch.is_tensor(value)
        ]
