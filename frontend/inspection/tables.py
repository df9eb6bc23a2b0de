"""The page's tables: what takes the most time or bytes, with a bar for each row."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from ptekit.exir_ext.wording import readable_count, readable_size, readable_time
from ptekit.frontend.inspection.pictures import element
from ptekit.frontend.inspection.shares import Share
from ptekit.frontend.records.contents import NamedWeight

# The first are in view. The rest, up to the second number, open on a click.
_SHOWN, _LISTED = 10, 200


def share_table(title: str, shares: Sequence[Share], whole: Share) -> list[Element]:
    is_timed = whole.seconds is not None

    def row(share: Share) -> Element:
        own, all_of_it = (each.weight[not is_timed] for each in (share, whole))
        time = [readable_time(share.seconds) if share.seconds else ""] * is_timed
        sizes = map(readable_size, (share.moved_bytes, share.weight_bytes))
        return _row(
            share.name,
            own / (all_of_it or 1),
            *time,
            str(share.calls),
            *sizes,
            readable_count(share.operations),
        )

    heads = ["share of time", "time"] if is_timed else ["share of bytes (est.)"]
    return _table(
        title,
        [*heads, "calls", "moved (est.)", "weights (est.)", "operations (est.)"],
        list(map(row, shares[:_LISTED])),
        len(shares),
    )


def weight_table(weights: Sequence[NamedWeight]) -> list[Element]:
    total = sum(each.bytes for each in weights) or 1
    rows = [
        _row(each.name, each.bytes / total, readable_size(each.bytes), ", ".join(each.dtypes))
        for each in weights[:_LISTED]
    ]
    return _table("The largest weights", ["share of weights", "size", "stored as"], rows, len(weights))


def _row(name: str, share: float, *cells: str) -> Element:
    bar = element(
        "td", f"{share:.1%}", style=f"background-size: {min(max(share, 0), 1):.1%} 70%", class_="bar"
    )
    return element("tr", element("td", name, class_="name"), bar, *(element("td", text) for text in cells))


def _table(title: str, heads: Sequence[str], rows: Sequence[Element], count: int) -> list[Element]:
    if not rows:
        return []
    head = element("tr", element("th", "", class_="name"), *(element("th", text) for text in heads))
    parts = [element("h3", title), element("table", head, *rows[:_SHOWN], class_="shares")]
    if rest := rows[_SHOWN:]:
        summary = element("summary", f"{len(rest)} more" + f", of {count} in all" * (count > len(rows)))
        parts.append(element("details", summary, element("table", *rest, class_="shares")))
    return parts
