"""Draws the pictures of the HTML page, as SVG."""

import re
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from ptekit.exir_ext.formatting import readable_size, readable_time
from ptekit.frontend.records.contents import Step

PALETTE = ["#8ec5f0", "#9fd8a8", "#c9b3f0", "#f5d67b", "#8fdad5", "#f2a9c6"]
_WIDTH = 1040

# The bars of a chart stand on the baseline, and rise by at most this height.
_BASELINE = 128
_MAX_BAR_HEIGHT = 110

# A graph has one box for each call, on a grid.
_COLUMNS = 10
_COLUMN_WIDTH = 104
_ROW_HEIGHT = 46
_FIRST_ROW_Y = 24
_BOX_WIDTH = 90
_BOX_HEIGHT = 22
_MAX_LABEL_LENGTH = 15
# An edge along a column bends sideways by the first of these, and one along a row upwards by the second.
_SIDEWAYS_BEND = 110
_UPWARD_BEND = 40


def element(tag: str, *children: Element | str, **attributes: object) -> Element:
    """Makes an element. In an attribute's name, `_` stands for `-`, and a final one is dropped (`class_`)."""
    result = Element(tag)
    for name, value in attributes.items():
        text = f"{value:.1f}" if isinstance(value, float) else str(value)
        result.set(name.rstrip("_").replace("_", "-"), text)
    result.text = "".join(child for child in children if isinstance(child, str))
    result.extend(child for child in children if not isinstance(child, str))
    return result


def size_picture(sizes: Mapping[str, int], colours: Mapping[str, str]) -> Element:
    """Draws one bar that is divided among the uses of a file's bytes."""
    bars = []
    left = 0.0
    for use, size in sizes.items():
        width = _WIDTH * size / sum(sizes.values())
        title = element("title", f"{use}: {size} bytes")
        bars.append(element("rect", title, x=left, width=max(width, 1.0), height=20, fill=colours[use]))
        left += width
    return _picture("sizes", 20, bars)


def graph_picture(steps: Sequence[Step], colours: Mapping[str, str], span: range | None = None) -> Element:
    """Draws the calls in `span`, or all. They snake from row to row, so that most edges join neighbours."""
    span = span or range(len(steps))
    edges = []
    boxes = []
    for number in span:
        step = steps[number]
        cell = number - span.start
        edges += [_edge(producer - span.start, cell) for producer in step.reads if producer in span]
        x, y = _centre(cell)
        box = element(
            "rect",
            x=x - _BOX_WIDTH // 2,
            y=y - _BOX_HEIGHT // 2,
            width=_BOX_WIDTH,
            height=_BOX_HEIGHT,
            rx=5,
            fill=colours[step.place],
        )
        label = element("text", _short_name(step.name), x=x, y=y + 4, text_anchor="middle")
        boxes.append(element("g", element("title", _tooltip(number, step)), box, label, class_="call"))
    _, last_y = _centre(len(span) - 1)
    return _picture("graph", last_y + _BOX_HEIGHT, [*edges, *boxes])


def _edge(from_cell: int, to_cell: int) -> Element:
    """Draws a straight line between neighbours, and an arc between any other two cells."""
    from_x, from_y = _centre(from_cell)
    x, y = _centre(to_cell)
    if from_cell == to_cell - 1:
        command = "L"
    else:
        control_x = (x + from_x) / 2
        control_y = (y + from_y) / 2
        # Along a row or a column, a straight edge would hide behind the boxes between its ends.
        if x == from_x:
            control_x += _SIDEWAYS_BEND if x < _WIDTH / 2 else -_SIDEWAYS_BEND
        if y == from_y:
            control_y -= _UPWARD_BEND
        command = f"Q {control_x} {control_y}"
    return element("path", d=f"M {from_x} {from_y} {command} {x} {y}", fill="none", stroke="#9aa5b1")


def memory_picture(steps: Sequence[Step], colours: Mapping[str, str], allocated: int) -> Element:
    """Draws a bar for the live bytes at each call, and a line at the bytes that are allocated."""
    peak = max(step.live_bytes for step in steps)
    scale = max(peak, allocated, 1)
    bars = _bars(steps, colours, [(step.live_bytes / scale, f"{step.live_bytes} bytes") for step in steps])
    level = _BASELINE - _MAX_BAR_HEIGHT * allocated / scale
    line = element("line", x1=0, x2=_WIDTH, y1=level, y2=level, stroke="#616e7c", stroke_dasharray="4 3")
    text = f"{readable_size(allocated)} allocated, and at most {readable_size(peak)} alive"
    label = element("text", text, x=_WIDTH, y=level - 5, text_anchor="end")
    return _picture("memory", _BASELINE, [*bars, line, label])


def time_picture(steps: Sequence[Step], colours: Mapping[str, str]) -> Element:
    """Draws a bar for the time of each call."""
    times = [step.seconds or 0 for step in steps]
    longest = max(times)
    bars = _bars(steps, colours, [(seconds / longest, readable_time(seconds)) for seconds in times])
    label = f"{readable_time(sum(times))} in all, and at most {readable_time(longest)} in one call"
    return _picture("time", _BASELINE, [*bars, element("text", label, x=_WIDTH, y=12, text_anchor="end")])


def _bars(
    steps: Sequence[Step], colours: Mapping[str, str], values: Sequence[tuple[float, str]]
) -> list[Element]:
    """Draws a bar for each step. Each of `values` is a fraction of the full height, and a tooltip's text."""
    pitch = _WIDTH / len(steps)
    # Wide bars have gaps between them. Thin ones overlap, so that no background shows through.
    width = pitch * (0.9 if pitch > 4 else 1.1)
    bars = []
    for number, (step, (fraction, text)) in enumerate(zip(steps, values, strict=True)):
        title = element("title", f"{number}: {step.name}, {text}\n{step.module}".rstrip())
        height = _MAX_BAR_HEIGHT * float(fraction)
        position = {"x": number * pitch, "y": _BASELINE - height}
        bars.append(element("rect", title, **position, width=width, height=height, fill=colours[step.place]))
    return bars


def _tooltip(number: int, step: Step) -> str:
    time = readable_time(step.seconds) if step.seconds else ""
    lines = [f"{number}: {step.name} on {step.place}", step.result, step.module, step.source, time]
    return "\n".join(filter(None, lines))


def _picture(name: str, height: int, parts: Sequence[Element]) -> Element:
    return element("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=name, class_=name)


def _centre(cell: int) -> tuple[int, int]:
    """Returns the coordinates of a cell of the grid. Every second row runs from right to left."""
    row, column = divmod(cell, _COLUMNS)
    if row % 2 == 1:
        column = _COLUMNS - 1 - column
    return column * _COLUMN_WIDTH + _COLUMN_WIDTH // 2, row * _ROW_HEIGHT + _FIRST_ROW_Y


def _short_name(operator: str) -> str:
    """Returns a label that fits a box. Both `aten.add.Tensor` and `aten::add.out` become `add`."""
    parts = re.split(r"::|\.", operator)
    name = parts[1] if len(parts) > 1 else parts[0]
    name = name.strip("_").removesuffix("_copy")
    if len(name) > _MAX_LABEL_LENGTH:
        return f"{name[: _MAX_LABEL_LENGTH - 1]}…"
    return name
