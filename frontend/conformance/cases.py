"""A model with the calls to make on it, which is what most conformance cases are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import PtekitError
from ptekit.frontend.conformance.outcomes import skipped
from ptekit.frontend.eager.running import copied
from ptekit.frontend.export.tracing.methods import exported_methods

# The positional arguments of one call.
Arguments: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Case:
    """A model, and calls that are made in order on one loaded program, so that its state carries over.

    The first call is the example for the export. An axis is dynamic if its size differs among the calls.
    """

    model: torch.nn.Module
    calls: Sequence[Arguments]

    def trace(self) -> ExportedProgram:
        """Returns the model's program. No backend takes part yet, so a failure only skips the case."""
        example = copied(self.calls[0])
        try:
            return exported_methods(self.model, example, self._dynamic_shapes(example), [])["forward"]
        except PtekitError as error:
            raise skipped(f"it cannot be traced: {error}") from error

    def _dynamic_shapes(self, example: Arguments) -> ShapesCollection | None:
        shapes = ShapesCollection()
        for leaf, *in_each_call in zip(tree_leaves(example), *map(tree_leaves, self.calls), strict=True):
            if not torch.is_tensor(leaf):
                continue
            sizes_by_axis = zip(*(tensor.shape for tensor in in_each_call), strict=True)
            dims = {
                axis: Dim.DYNAMIC(min=min(sizes), max=max(sizes))
                for axis, sizes in enumerate(sizes_by_axis)
                if len(set(sizes)) > 1
            }
            if dims:
                shapes[leaf] = dims
        return shapes if len(shapes) else None
