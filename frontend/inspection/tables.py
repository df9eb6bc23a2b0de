"""Builds the HTML page's tables of what takes the most time or bytes, with a bar in each row."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from ptekit.exir_ext.formatting import readable_count, readable_size, readable_time
from ptekit.frontend.inspection.pictures import element
from ptekit.frontend.inspection.shares import Share
from ptekit.frontend.records.contents import NamedWeight

# A table shows this many rows at first. The rest open on a click, up to a limit.
_ROWS_SHOWN = 10
_MAX_ROWS = 200


def share_table(title: str, shares: Sequence[Share], total: Share) -> list[Element]:
    """Returns a table of groups of steps, with bars for their times, or for their bytes if untimed."""
    is_timed = total.seconds is not None
    rows = []
    for share in shares[:_MAX_ROWS]:
        cells = []
        if is_timed:
            fraction = (share.seconds or 0) / (total.seconds or 1)
            cells.append(readable_time(share.seconds) if share.seconds else "")
        else:
            fraction = share.total_bytes / (total.total_bytes or 1)
        cells += [
            str(share.calls),
            readable_size(share.moved_bytes),
            readable_size(share.weight_bytes),
            readable_count(share.operations),
        ]
        rows.append(_row(share.name, fraction, cells))
    headings = ["share of time", "time"] if is_timed else ["share of bytes (est.)"]
    headings += ["calls", "moved (est.)", "weights (est.)", "operations (est.)"]
    return _table(title, headings, rows, len(shares))


def weight_table(weights: Sequence[NamedWeight]) -> list[Element]:
    total_bytes = sum(weight.bytes for weight in weights) or 1
    rows = [
        _row(weight.name, weight.bytes / total_bytes, [readable_size(weight.bytes), ", ".join(weight.dtypes)])
        for weight in weights[:_MAX_ROWS]
    ]
    return _table("The largest weights", ["share of weights", "size", "stored as"], rows, len(weights))


def _row(name: str, fraction: float, cells: Sequence[str]) -> Element:
    bar_width = min(max(fraction, 0), 1)
    bar = element("td", f"{fraction:.1%}", style=f"background-size: {bar_width:.1%} 70%", class_="bar")
    return element("tr", element("td", name, class_="name"), bar, *(element("td", text) for text in cells))


def _table(title: str, headings: Sequence[str], rows: Sequence[Element], full_count: int) -> list[Element]:
    """Returns a titled table, or nothing if there are no rows. `full_count` includes any rows left out."""
    if not rows:
        return []
    header = element("tr", element("th", "", class_="name"), *(element("th", text) for text in headings))
    parts = [element("h3", title), element("table", header, *rows[:_ROWS_SHOWN], class_="shares")]
    if hidden := rows[_ROWS_SHOWN:]:
        summary = f"{len(hidden)} more"
        if full_count > len(rows):
            summary += f", of {full_count} in all"
        parts.append(
            element("details", element("summary", summary), element("table", *hidden, class_="shares"))
        )
    return parts
