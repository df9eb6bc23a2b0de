"""The size of a method's image: fixed, or dynamic within a range."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from torch.export import Dim

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.records.image_steps import Size, within_range

# A camera's photo, at which a dynamic method is traced.
_USUAL_PHOTO = (480, 640)
# A processor's range must cover these. Their odd sides also reveal what multiple it rounds to.
_PHOTOS = (_USUAL_PHOTO, (1080, 1920), (457, 301), (353, 599), (611, 607))
# These give the same longer side only if the processor has a limit of its own.
_PANORAMAS = ((300, 2400), (250, 2500))
# This bounds a processor that leaves photos at their own size.
_LONGEST_DEFAULT_SIDE = 1344
_SHORTEST_DEFAULT_SIDE = 64
_LONGEST_SIDE = 8192
_SIZE = re.compile(
    r"(\d{1,9})(?:\s*(x|\N{MULTIPLICATION SIGN}|,|\.\.)\s*(\d{1,9}))?", re.ASCII | re.IGNORECASE
)


class SideRange(NamedTuple):
    least: int
    most: int


def parse_size(given: Any) -> Size | SideRange:
    """Reads a height and a width, one side of a square, or a range such as "224..800"."""
    text = "x".join(map(str, given)) if isinstance(given, tuple | list) else str(given).strip()
    match = _SIZE.fullmatch(text)
    if not match:
        raise UsageError(f"cannot read the image size {given!r}: write 480x640, 512, or a range as 224..800")
    first = int(match[1])
    second = int(match[3] or first)
    if not (0 < first <= _LONGEST_SIDE and 0 < second <= _LONGEST_SIDE):
        raise UsageError(f"each side of the image size must be from 1 to {_LONGEST_SIDE}, unlike {text}")
    if match[2] != "..":
        return first, second
    if first >= second:
        raise UsageError(f"the range of the image size must rise, unlike {text}")
    return SideRange(first, second)


@dataclass(frozen=True)
class InputSize:
    # The fixed size, or the one that a camera's photo gets.
    usual: Size
    side_range: SideRange | None = None
    # Each dynamic side is a multiple of this.
    multiple: int = 1

    @classmethod
    def of_processor(cls, size_after: Callable[[Size], Size]) -> Self:
        """Returns the sizes that a processor gives. `size_after` takes a photo's size to its result's."""
        sizes = [size_after(photo) for photo in _PHOTOS]
        usual = sizes[0]
        if len(set(sizes)) == 1:
            return cls(usual)
        sides = [side for size in sizes for side in size]
        multiple = math.gcd(*sides)
        limits = {max(size_after(photo)) for photo in _PANORAMAS}
        most = max(*sides, *limits) if len(limits) == 1 else min(max(sides), _LONGEST_DEFAULT_SIDE)
        least = min(_SHORTEST_DEFAULT_SIDE, min(usual) // 2)
        return cls(usual, multiple=multiple).within(SideRange(least, most))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        height, width = data["usual"]
        side_range = SideRange(*data["side_range"]) if data["side_range"] else None
        return cls((height, width), side_range, data["multiple"])

    def as_json(self) -> dict[str, Any]:
        side_range = list(self.side_range) if self.side_range else None
        return {"usual": list(self.usual), "side_range": side_range, "multiple": self.multiple}

    def __str__(self) -> str:
        if self.side_range:
            return f"{self.side_range.least} to {self.side_range.most} on each side"
        return f"{self.usual[0]}x{self.usual[1]}"

    @property
    def largest(self) -> Size:
        return (self.side_range.most,) * 2 if self.side_range else self.usual

    def within(self, asked: SideRange) -> Self:
        """Returns the dynamic size that has all the multiples in a range."""
        # Tracing would fix an axis that can have a single patch.
        least = max(math.ceil(asked.least / self.multiple), 2) * self.multiple
        most = asked.most // self.multiple * self.multiple
        if least >= most:
            raise UsageError(
                f"the model's sides are multiples of {self.multiple}, and {asked.least}..{asked.most} holds "
                "too few of those: give a wider range, or a fixed size"
            )
        side_range = SideRange(least, most)
        return replace(self, usual=within_range(self.usual, side_range, self.multiple), side_range=side_range)

    def nearest(self, size: Size) -> Size:
        """Returns the size that the input takes for an image of this size."""
        return within_range(size, self.side_range, self.multiple) if self.side_range else self.usual

    def dynamic_shapes(self) -> list[dict[int, object] | None] | None:
        if self.side_range is None:
            return None
        least, most = (side // self.multiple for side in self.side_range)
        if self.multiple == 1:
            return [{2: Dim.DYNAMIC(min=least, max=most), 3: Dim.DYNAMIC(min=least, max=most)}]
        rows, columns = (self.multiple * Dim(name, min=least, max=most) for name in ("rows", "columns"))
        return [{2: rows, 3: columns}]
