"""Constants, which say what they are at once, and compute their numbers when asked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch

from ptekit.backends.vulkan.ir.encodings import Dense, Encoding, Parts
from ptekit.backends.vulkan.ir.values import Shaped

# Each reading repeats every step back to a stored weight, so a longer chain is computed once and kept.
_MOST_STEPS = 4


@dataclass(eq=False)
class Weight(Shaped):
    """It keeps no result, so a folded or rearranged weight takes memory only while it is being read."""

    # As the model sees it, whatever the encoding.
    shape: tuple[int, ...]
    dtype: torch.dtype
    # None if only the shape is known, as it is while a node is judged.
    load: Callable[[], Parts] | None = None
    encoding: Encoding = field(default_factory=Dense)
    steps: int = 0

    @classmethod
    def of(cls, values: torch.Tensor) -> Self:
        return cls(tuple(values.shape), values.dtype, lambda: (values,))

    @classmethod
    def derive(cls, function: Callable[..., torch.Tensor], *sources: "Weight") -> Self:
        """What `function` makes of the sources' numbers. It must work on meta tensors too."""
        outline = function(*(torch.empty(each.shape, dtype=each.dtype, device="meta") for each in sources))
        if not all(source.is_known for source in sources):
            return cls(tuple(outline.shape), outline.dtype)

        def compute() -> torch.Tensor:
            return function(*(source.dequantize() for source in sources))

        if (steps := 1 + max(source.steps for source in sources)) > _MOST_STEPS:
            return cls.of(compute())
        return cls(tuple(outline.shape), outline.dtype, lambda: (compute(),), steps=steps)

    @property
    def is_known(self) -> bool:
        return self.load is not None

    def dequantize(self) -> torch.Tensor:
        """The numbers that a kernel is to compute with. They may be the model's own: do not write to them."""
        if self.load is None:
            raise ValueError("only the shape of this weight is known")
        return self.encoding.decode(self.load(), self.shape).to(self.dtype)

    def encoded(self, encoding: Encoding) -> "Weight":
        load = (lambda: encoding.encode(self.dequantize())) if self.is_known else None
        return Weight(self.shape, self.dtype, load, encoding, self.steps + 1)

    def to(self, dtype: torch.dtype) -> "Weight":
        return Weight.derive(lambda values: values.to(dtype), self)

    def reshape(self, shape: tuple[int, ...]) -> "Weight":
        return Weight.derive(lambda values: values.reshape(shape), self)
