"""Constants, which say what they are at once, and compute their numbers when asked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch

from ptekit.backends.vulkan.ir.values import Shaped

# Each reading repeats every step back to a stored weight, so a longer chain is computed once and kept.
_MOST_STEPS = 4


@dataclass(eq=False)
class Weight(Shaped):
    """It keeps no result, so a folded or rearranged weight takes memory only while it is being read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # None if only the shape is known, as it is while a node is judged.
    load: Callable[[], torch.Tensor] | None = None
    # That of the model's weight which it comes from, if any.
    name: str = ""
    steps: int = 0
    # Tells the parts of one weight apart.
    part: str = ""

    @property
    def origin(self) -> tuple[str, tuple[int, ...], str]:
        """Equal for the uses of a tied weight."""
        return self.name, self.shape, self.part

    @classmethod
    def of(cls, values: torch.Tensor, name: str = "") -> Self:
        return cls(tuple(values.shape), values.dtype, lambda: values, name)

    @classmethod
    def derive(cls, function: Callable[..., torch.Tensor], *sources: "Weight") -> Self:
        """What `function` makes of the sources' numbers. It must work on meta tensors too."""
        outline = function(*(torch.empty(each.shape, dtype=each.dtype, device="meta") for each in sources))
        if not all(source.is_known for source in sources):
            return cls(tuple(outline.shape), outline.dtype)

        def compute() -> torch.Tensor:
            return function(*(source.read() for source in sources))

        name = next((source.name for source in sources if source.name), "")
        part = "".join(source.part for source in sources)
        if (steps := 1 + max(source.steps for source in sources)) > _MOST_STEPS:
            return replace(cls.of(compute(), name), part=part)
        return cls(tuple(outline.shape), outline.dtype, compute, name, steps, part)

    @property
    def is_known(self) -> bool:
        return self.load is not None

    def read(self) -> torch.Tensor:
        """They may be the model's own numbers: do not write to them."""
        if self.load is None:
            raise ValueError("only the shape of this weight is known")
        return self.load()

    def to(self, dtype: torch.dtype) -> "Weight":
        return Weight.derive(lambda values: values.to(dtype), self)

    def reshape(self, shape: tuple[int, ...]) -> "Weight":
        return Weight.derive(lambda values: values.reshape(shape), self)
