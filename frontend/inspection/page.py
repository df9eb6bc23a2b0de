"""An inspection as one HTML page. Built as a tree, it cannot take a name from the file for markup."""

from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from ptekit.exir_ext.wording import readable_size
from ptekit.frontend.inspection.findings import Contents, Method
from ptekit.frontend.inspection.pictures import PALETTE, element, graph_picture, memory_picture, size_picture
from ptekit.frontend.inspection.text import data_text, method_rows

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 1040px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 18px; margin: 28px 0 6px } h3 { font-size: 14px; margin: 18px 0 6px }
p { margin: 4px 0 } th { text-align: left; color: #616e7c; font-weight: normal; padding-right: 18px; white-space: nowrap }
th, td { vertical-align: top } td, h1, h2, li { overflow-wrap: anywhere }
svg { width: 100%; display: block } svg text { font-size: 11px; fill: #1f2933 } .call text { font-size: 9.5px }
.key { margin-right: 16px; display: inline-block } .key i { display: inline-block; width: 11px; height: 11px; margin-right: 5px }
.problems { color: #ab091e }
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
        *(part for method in found.methods for part in _method(method)),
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
    return [
        *parts,
        element("h3", "Where each call runs, in order"),
        _legend({place: colour for place, colour in colours.items() if place in used}),
        graph_picture(method.steps, colours),
        element("h3", "Activation memory alive at each call"),
        memory_picture(method.steps, colours, method.allocated_bytes),
    ]


def _legend(colours: dict[str, str]) -> Element:
    keys = (
        element("span", element("i", style=f"background: {colour}"), element("span", label), class_="key")
        for label, colour in colours.items()
    )
    return element("p", *keys)
