"""An inspection as one HTML page. Built as a tree, it cannot take a name from the file for markup."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from ptekit.exir_ext.wording import counted, readable_size, readable_time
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

_MOST_IN_ONE_PICTURE = 120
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


def page(found: Contents) -> str:
    name = Path(found.file).name
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width"),
        element("title", name),
        element("style", _STYLE),
    )
    colours = dict(zip(found.sizes, PALETTE * len(found.sizes), strict=False))
    body = element(
        "body",
        element("h1", name),
        element("p", f"{readable_size(found.size_bytes)}. Data files: {data_text(found.external_data)}."),
        element("ul", *(element("li", problem) for problem in found.problems), class_="problems"),
        element("h3", "Where the bytes go"),
        size_picture(found.sizes, colours),
        _legend({f"{use}, {readable_size(size)}": colours[use] for use, size in found.sizes.items()}),
        *weight_table(found.weights),
        *(part for method in found.methods if method.steps or method.inputs for part in _method(method)),
        *_constant_methods(found.methods),
    )
    return "<!doctype html>\n" + tostring(
        element("html", head, body, lang="en"), encoding="unicode", method="html"
    )


def _method(method: Method) -> list[Element]:
    rows = (element("tr", element("th", label), element("td", text)) for label, text in method_rows(method))
    parts = [element("h2", f"Method {method.name}"), element("table", *rows)]
    if not method.steps:
        return parts
    delegates = list(dict.fromkeys(delegate.id for delegate in method.delegates))
    colours = {
        "CPU": "#f7a072",
        "copy": "#cbd2d9",
        **dict(zip(delegates, PALETTE * len(delegates), strict=False)),
    }
    used = {step.place for step in method.steps}
    whole, lines = Share.of(method.name, method.steps), by_line(method.steps)
    times = [element("h3", "Time of each call"), time_picture(method.steps, colours)] if whole.seconds else []
    return [
        *parts,
        *times,
        *share_table("By module", by_module(method.steps), whole),
        *share_table("By source line", [each for each in lines if each.name != UNKNOWN], whole),
        *share_table("By operator", by_operator(method.steps), whole),
        element("h3", "Activation memory alive at each call"),
        memory_picture(method.steps, colours, method.allocated_bytes),
        element("h3", "Where each call runs, in order"),
        _legend({place: colour for place, colour in colours.items() if place in used}),
        *_graph(method.steps, colours),
    ]


def _graph(steps: list[Step], colours: dict[str, str]) -> list[Element]:
    """A long one is folded, a layer to a line."""
    if len(steps) <= _MOST_IN_ONE_PICTURE:
        return [graph_picture(steps, colours)]
    parts = []
    for name, span in _stretches(steps):
        share = Share.of(name, steps[span.start : span.stop])
        places = ", ".join(dict.fromkeys(steps[at].place for at in span))
        cost = readable_time(share.seconds) if share.seconds else f"{readable_size(share.moved_bytes)} moved"
        summary = element(
            "summary", f"{name or 'outside the layers'}: {counted(len(span), 'call')} on {places}, {cost}"
        )
        parts.append(element("details", summary, graph_picture(steps, colours, span)))
    return parts


def _stretches(steps: list[Step]) -> list[tuple[str, range]]:
    """One starts at the first call of each numbered module, since later calls may be mingled."""
    starts, after = dict[str, int](), 0
    for at, step in enumerate(steps):
        if layer := re.match(r"(.*?\.)??\d+(?=\.|$)", step.module):
            starts.setdefault(layer[0], at)
            after = at + 1
    names = {0: ""} | {at: name for name, at in starts.items()} | {after: ""}
    return [
        (name, range(first, min(first + _MOST_IN_ONE_PICTURE, end)))
        for (start, name), end in zip(names.items(), [*list(names)[1:], len(steps)], strict=True)
        for first in range(start, end, _MOST_IN_ONE_PICTURE)
    ]


def _constant_methods(methods: list[Method]) -> list[Element]:
    names = [method.name for method in methods if not (method.steps or method.inputs)]
    return [element("h2", "Methods that return constants"), element("p", ", ".join(names))] if names else []


def _legend(colours: dict[str, str]) -> Element:
    keys = (
        element("span", element("i", style=f"background: {colour}"), element("span", label), class_="key")
        for label, colour in colours.items()
    )
    return element("p", *keys)
