"""Lazy constants: their shape and dtype are known at once, and their values are computed on demand."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch

from ptekit.backends.vulkan.ir.values import Shaped

# Each read repeats every derivation back to a stored weight, so a longer chain is computed once and kept.
_MOST_STEPS = 4


@dataclass(eq=False)
class Weight(Shaped):
    """A constant tensor.

    It caches nothing, so a folded or rearranged weight takes memory only while it is being read.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    # Computes the values. It is None if only the shape is known, as it is during a verdict's trial run.
    load: Callable[[], torch.Tensor] | None = None
    # The name of the model's weight from which this one is derived, if any.
    name: str = ""
    # How many derivations each read repeats.
    steps: int = 0
    # A label that tells the pieces of one split weight apart.
    part: str = ""

    @property
    def origin(self) -> tuple[str, tuple[int, ...], str]:
        """Returns a key that is equal for all uses of a tied weight."""
        return self.name, self.shape, self.part

    @classmethod
    def of(cls, values: torch.Tensor, name: str = "") -> Self:
        return cls(tuple(values.shape), values.dtype, lambda: values, name)

    @classmethod
    def derive(cls, function: Callable[..., torch.Tensor], *sources: "Weight") -> Self:
        """Returns the weight that `function` computes from the sources' values.

        The function must also work on meta tensors, which give the result's shape and dtype.
        """
        meta = function(*(torch.empty(x.shape, dtype=x.dtype, device="meta") for x in sources))
        if not all(source.is_known for source in sources):
            return cls(tuple(meta.shape), meta.dtype)

        def compute() -> torch.Tensor:
            return function(*(source.read() for source in sources))

        name = next((source.name for source in sources if source.name), "")
        part = "".join(source.part for source in sources)
        steps = 1 + max(source.steps for source in sources)
        if steps > _MOST_STEPS:
            return replace(cls.of(compute(), name), part=part)
        return cls(tuple(meta.shape), meta.dtype, load=compute, name=name, steps=steps, part=part)

    @property
    def is_known(self) -> bool:
        """Says whether the values can be read, and not only the shape."""
        return self.load is not None

    def read(self) -> torch.Tensor:
        """Returns the values. They may be the model's own tensor, so do not write to them."""
        if self.load is None:
            raise ValueError("only the shape of this weight is known")
        return self.load()

    def to(self, dtype: torch.dtype) -> "Weight":
        return Weight.derive(lambda values: values.to(dtype), self)

    def reshape(self, shape: tuple[int, ...]) -> "Weight":
        return Weight.derive(lambda values: values.reshape(shape), self)
