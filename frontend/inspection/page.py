"""Renders an inspection as one HTML page.

The page is built as a tree of elements, so a name from the file can never be taken for markup.
"""

import re
from collections.abc import Iterable
from itertools import cycle, pairwise
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from ptekit.exir_ext.formatting import counted, readable_size, readable_time
from ptekit.frontend.inspection.pictures import (
    PALETTE,
    element,
    graph_picture,
    memory_picture,
    size_picture,
    time_picture,
)
from ptekit.frontend.inspection.shares import UNKNOWN, Share, by_line, by_module, by_operator
from ptekit.frontend.inspection.tables import share_table, weight_table
from ptekit.frontend.inspection.text import data_text, method_rows
from ptekit.frontend.records.contents import Contents, Method, Step

_MAX_CALLS_IN_ONE_PICTURE = 120
# Matches a module's path up to its first numbered part, such as `layers.3` in `layers.3.mlp`.
_LAYER = re.compile(r"(.*?\.)??\d+(?=\.|$)")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 1040px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 18px; margin: 28px 0 6px } h3 { font-size: 14px; margin: 18px 0 6px }
p { margin: 4px 0 } th { text-align: left; color: #616e7c; font-weight: normal; padding-right: 18px; white-space: nowrap }
th, td { vertical-align: top } td, h1, h2, li { overflow-wrap: anywhere }
svg { width: 100%; display: block } svg text { font-size: 11px; fill: #1f2933 } .call text { font-size: 9.5px }
.key { margin-right: 16px; display: inline-block } .key i { display: inline-block; width: 11px; height: 11px; margin-right: 5px }
.problems { color: #ab091e } summary { cursor: pointer; color: #3e4c59; padding: 2px 0 }
.shares { width: 100%; table-layout: fixed; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
.shares td, .shares th { text-align: right; padding: 1px 6px; border-bottom: 1px solid #eef1f4; white-space: normal } .shares .name { width: 38%; text-align: left }
.bar { background: linear-gradient(#8ec5f0, #8ec5f0) no-repeat left center }
"""  # noqa: E501


def page(contents: Contents) -> str:
    name = Path(contents.file).name
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width"),
        element("title", name),
        element("style", _STYLE),
    )
    colours = _assign_colours(contents.sizes)
    body = element(
        "body",
        element("h1", name),
        element(
            "p", f"{readable_size(contents.size_bytes)}. Data files: {data_text(contents.external_data)}."
        ),
        element("ul", *(element("li", problem) for problem in contents.problems), class_="problems"),
        element("h3", "Where the bytes go"),
        size_picture(contents.sizes, colours),
        _legend({f"{use}, {readable_size(size)}": colours[use] for use, size in contents.sizes.items()}),
        *weight_table(contents.weights),
    )
    constant_methods = []
    for method in contents.methods:
        if method.steps or method.inputs:
            body.extend(_method_section(method))
        else:
            constant_methods.append(method.name)
    if constant_methods:
        body.append(element("h2", "Methods that return constants"))
        body.append(element("p", ", ".join(constant_methods)))
    html = element("html", head, body, lang="en")
    return "<!doctype html>\n" + tostring(html, encoding="unicode", method="html")


def _assign_colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(PALETTE)))


def _method_section(method: Method) -> list[Element]:
    rows = (element("tr", element("th", label), element("td", text)) for label, text in method_rows(method))
    parts = [element("h2", f"Method {method.name}"), element("table", *rows)]
    if not method.steps:
        return parts
    colours = {"CPU": "#f7a072", "copy": "#cbd2d9"}
    colours |= _assign_colours(delegate.id for delegate in method.delegates)
    used_places = {step.place for step in method.steps}
    total = Share.of(method.name, method.steps)
    if total.seconds:
        parts += [element("h3", "Time of each call"), time_picture(method.steps, colours)]
    known_lines = [share for share in by_line(method.steps) if share.name != UNKNOWN]
    return [
        *parts,
        *share_table("By module", by_module(method.steps), total),
        *share_table("By source line", known_lines, total),
        *share_table("By operator", by_operator(method.steps), total),
        element("h3", "Activation memory alive at each call"),
        memory_picture(method.steps, colours, method.allocated_bytes),
        element("h3", "Where each call runs, in order"),
        _legend({place: colour for place, colour in colours.items() if place in used_places}),
        *_graph(method.steps, colours),
    ]


def _graph(steps: list[Step], colours: dict[str, str]) -> list[Element]:
    """Draws the graph of calls. A long one is collapsed to a line for each layer, which opens on a click."""
    if len(steps) <= _MAX_CALLS_IN_ONE_PICTURE:
        return [graph_picture(steps, colours)]
    parts = []
    for layer, span in _spans_by_layer(steps):
        layer_steps = steps[span.start : span.stop]
        share = Share.of(layer, layer_steps)
        places = ", ".join(dict.fromkeys(step.place for step in layer_steps))
        cost = readable_time(share.seconds) if share.seconds else f"{readable_size(share.moved_bytes)} moved"
        summary = f"{layer or 'outside the layers'}: {counted(len(span), 'call')} on {places}, {cost}"
        parts.append(element("details", element("summary", summary), graph_picture(steps, colours, span)))
    return parts


def _spans_by_layer(steps: list[Step]) -> list[tuple[str, range]]:
    """Cuts the steps into spans that each fit a picture, and names each after its layer.

    A layer's span starts at its first call, since its later calls may be mixed with those of other layers.
    The spans before and after all layers have an empty name.
    """
    start_by_layer: dict[str, int] = {}
    end_of_layers = 0
    for position, step in enumerate(steps):
        if layer := _LAYER.match(step.module):
            start_by_layer.setdefault(layer[0], position)
            end_of_layers = position + 1
    name_by_start = {0: ""}
    for name, start in start_by_layer.items():
        name_by_start[start] = name
    name_by_start[end_of_layers] = ""

    spans = []
    for start, end in pairwise([*name_by_start, len(steps)]):
        for first in range(start, end, _MAX_CALLS_IN_ONE_PICTURE):
            spans.append((name_by_start[start], range(first, min(first + _MAX_CALLS_IN_ONE_PICTURE, end))))
    return spans


def _legend(colours: dict[str, str]) -> Element:
    keys = (
        element("span", element("i", style=f"background: {colour}"), element("span", label), class_="key")
        for label, colour in colours.items()
    )
    return element("p", *keys)
