"""What a file records of how a method is called: the structure of its arguments, and its dynamic sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ptekit.frontend.records.contents import Method
from ptekit.frontend.records.structure import Structure

KEY = "ptekit_signatures_v1"
# The value of `DynamicAxis.symbol` for an axis that follows none of the method's ranges.
NO_SYMBOL = -1


class DynamicAxis(NamedTuple):
    """An axis of an input whose size is `scale * symbol + offset`."""

    # The position of the input among the method's flat inputs.
    input: int
    axis: int
    # An index into `Signature.ranges`, or NO_SYMBOL.
    symbol: int
    scale: int
    offset: int


@dataclass(frozen=True)
class Signature:
    # The structure of each argument, by name. Those that the example gave by position come first.
    parameters: Mapping[str, Structure]
    result: Structure
    # The least and the largest value of each size symbol. It is None if only the file's bounds are known.
    ranges: Sequence[tuple[int, int]] | None = None
    dynamic_axes: Sequence[DynamicAxis] = ()
    # The traced value of each input that is no tensor, by position.
    constants: Mapping[int, Any] | None = None
    # The positions of the inputs that the method writes to.
    mutated: Sequence[int] = ()

    @classmethod
    def positional(cls, method: Method) -> Self:
        """Returns a signature that takes each input by position, and gives one output or a tuple of them."""
        parameters = {f"input_{position}": Structure() for position in range(len(method.inputs))}
        count = len(method.outputs)
        if count == 1:
            return cls(parameters, Structure())
        return cls(parameters, Structure("builtins:tuple", list(range(count)), [Structure()] * count))

    @classmethod
    def from_json(cls, data: Any, method: Method) -> Self:
        """Parses what `as_json` gave. An index that is out of range raises a ValueError."""
        parameters, result, ranges, axes, constants, mutated = data
        dynamic_axes = [
            DynamicAxis(
                input=int(position),
                axis=int(axis),
                symbol=_within(range(NO_SYMBOL, len(ranges)), symbol),
                scale=int(scale) or 1,
                offset=int(offset),
            )
            for position, axis, symbol, scale, offset in axes
        ]
        return cls(
            parameters={name: Structure.from_json(structure) for name, structure in parameters.items()},
            result=Structure.from_json(result),
            ranges=[(int(low), int(high)) for low, high in ranges],
            dynamic_axes=dynamic_axes,
            constants={int(position): value for position, value in constants.items()},
            mutated=[_within(range(len(method.inputs)), position) for position in mutated],
        )

    def as_json(self) -> Any:
        parameters = {name: structure.as_json() for name, structure in self.parameters.items()}
        return [
            parameters,
            self.result.as_json(),
            self.ranges,
            self.dynamic_axes,
            self.constants,
            self.mutated,
        ]

    @property
    def input_names(self) -> list[str]:
        """The name of each flat input, such as `x` or `batch.mask`."""
        return [path for name, structure in self.parameters.items() for path in structure.paths(name)]

    def matches(self, method: Method) -> bool:
        """Says whether the method has as many inputs as are recorded, and no fewer outputs."""
        has_inputs = len(self.input_names) == len(method.inputs)
        return has_inputs and len(self.result.paths("")) <= len(method.outputs)


def _within(allowed: range, value: Any) -> int:
    if value not in allowed:
        raise ValueError(f"{value!r} is not in {allowed}")
    return int(value)
