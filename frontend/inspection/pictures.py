"""The page's pictures, as SVG."""

import re
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from ptekit.exir_ext.wording import readable_size, readable_time
from ptekit.frontend.records.contents import Step

PALETTE = ["#8ec5f0", "#9fd8a8", "#c9b3f0", "#f5d67b", "#8fdad5", "#f2a9c6"]
_WIDTH = 1040
_BASELINE, _TALLEST = 128, 110
_COLUMNS, _COLUMN_WIDTH, _ROW_HEIGHT, _BOX_WIDTH, _BOX_HEIGHT = 10, 104, 46, 90, 22


def element(tag: str, *children: Element | str, **attributes: object) -> Element:
    """A `_` in an attribute's name stands for `-`, or ends a name that Python has taken."""
    names = (name.rstrip("_").replace("_", "-") for name in attributes)
    values = (f"{value:.1f}" if isinstance(value, float) else str(value) for value in attributes.values())
    made = Element(tag, dict(zip(names, values, strict=True)))
    made.text = "".join(child for child in children if isinstance(child, str))
    made.extend(child for child in children if not isinstance(child, str))
    return made


def size_picture(sizes: Mapping[str, int], colours: Mapping[str, str]) -> Element:
    bars, left = [], 0.0
    for use, size in sizes.items():
        width = _WIDTH * size / sum(sizes.values())
        title = element("title", f"{use}: {size} bytes")
        bars.append(element("rect", title, x=left, width=max(width, 1.0), height=20, fill=colours[use]))
        left += width
    return _picture("sizes", 20, bars)


def graph_picture(steps: Sequence[Step], colours: Mapping[str, str], span: range | None = None) -> Element:
    """The calls wind from row to row, so that most edges join neighbours. The others are arcs."""
    edges, boxes, span = [], [], span or range(len(steps))
    for number, step in zip(span, steps[span.start : span.stop], strict=True):
        x, y = _centre(number - span.start)
        for read in filter(span.__contains__, step.reads):
            from_x, from_y = _centre(read - span.start)
            # Along a row or a column, a straight edge would hide behind the boxes between its ends.
            aside = (110 if x < _WIDTH / 2 else -110) * (x == from_x), -40 * (y == from_y)
            bend = (
                "L"
                if read == number - 1
                else f"Q {(x + from_x) / 2 + aside[0]} {(y + from_y) / 2 + aside[1]}"
            )
            edges.append(
                element("path", d=f"M {from_x} {from_y} {bend} {x} {y}", fill="none", stroke="#9aa5b1")
            )
        corner = {"x": x - _BOX_WIDTH // 2, "y": y - _BOX_HEIGHT // 2}
        boxes.append(
            element(
                "g",
                element("title", _about(number, step)),
                element(
                    "rect", **corner, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=5, fill=colours[step.place]
                ),
                element("text", _short(step.name), x=x, y=y + 4, text_anchor="middle"),
                class_="call",
            )
        )
    return _picture("graph", _centre(len(span) - 1)[1] + _BOX_HEIGHT, [*edges, *boxes])


def memory_picture(steps: Sequence[Step], colours: Mapping[str, str], allocated: int) -> Element:
    peak = max(step.live_bytes for step in steps)
    most = max(peak, allocated, 1)
    bars = _bars(steps, colours, [(step.live_bytes / most, f"{step.live_bytes} bytes") for step in steps])
    level = _BASELINE - _TALLEST * allocated / most
    line = element("line", x1=0, x2=_WIDTH, y1=level, y2=level, stroke="#616e7c", stroke_dasharray="4 3")
    label = f"{readable_size(allocated)} allocated, and at most {readable_size(peak)} alive"
    return _picture(
        "memory",
        _BASELINE,
        [*bars, line, element("text", label, x=_WIDTH, y=level - 5, text_anchor="end")],
    )


def time_picture(steps: Sequence[Step], colours: Mapping[str, str]) -> Element:
    times = [step.seconds or 0 for step in steps]
    longest = max(times)
    bars = _bars(steps, colours, [(each / longest, readable_time(each)) for each in times])
    label = f"{readable_time(sum(times))} in all, and at most {readable_time(longest)} in one call"
    return _picture("time", _BASELINE, [*bars, element("text", label, x=_WIDTH, y=12, text_anchor="end")])


def _bars(
    steps: Sequence[Step], colours: Mapping[str, str], values: Sequence[tuple[float, str]]
) -> list[Element]:
    """Each value is a share of the full height, and its text."""
    width = _WIDTH / len(steps)
    return [
        element(
            "rect",
            element("title", f"{number}: {step.name}, {text}\n{step.module}".rstrip()),
            x=number * width,
            y=_BASELINE - _TALLEST * float(share),
            width=width * (0.9 if width > 4 else 1.1),
            height=_TALLEST * float(share),
            fill=colours[step.place],
        )
        for number, (step, (share, text)) in enumerate(zip(steps, values, strict=True))
    ]


def _about(number: int, step: Step) -> str:
    time = readable_time(step.seconds) if step.seconds else ""
    return "\n".join(
        filter(None, [f"{number}: {step.name} on {step.place}", step.result, step.module, step.source, time])
    )


def _picture(name: str, height: int, parts: Sequence[Element]) -> Element:
    return element("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=name, class_=name)


def _centre(number: int) -> tuple[int, int]:
    row, column = divmod(number, _COLUMNS)
    column = _COLUMNS - 1 - column if row % 2 else column
    return column * _COLUMN_WIDTH + _COLUMN_WIDTH // 2, row * _ROW_HEIGHT + 24


def _short(name: str) -> str:
    """`aten.add.Tensor` and `aten::add.out` are both `add`."""
    parts = re.split(r"::|\.", name)
    short = parts[min(1, len(parts) - 1)].strip("_").removesuffix("_copy")
    return short if len(short) <= 15 else f"{short[:14]}…"
