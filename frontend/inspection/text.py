"""Renders an inspection as the text that `ptekit inspect` prints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ptekit.exir_ext.formatting import counted, readable_size
from ptekit.frontend.records.contents import Contents, Delegate, ExternalData, Method

_MISFITS_LISTED = 5
_WEIGHTS_LISTED = 5


def inspection_text(contents: Contents, *, lists_calls: bool, lists_weights: bool) -> str:
    lines = [f"{contents.file}: {readable_size(contents.size_bytes)}"]
    lines += [f"  {readable_size(size):>12}  {use}" for use, size in contents.sizes.items()]
    lines.append(f"data files      {data_text(contents.external_data)}")
    lines += _weight_lines(contents, limit=None if lists_weights else _WEIGHTS_LISTED)
    for method in contents.methods:
        lines.append(f"method          {method.name}")
        lines += [f"  {label:<14}{text}" for label, text in method_rows(method)]
        if lists_calls:
            for number, step in enumerate(method.steps):
                lines.append(f"  {number:>5} {step.place}  {step.name} -> {step.result}")
    if contents.target:
        verdict = "does not fit" if contents.misfits else "fits"
        lines.append(f"target          {contents.target}: it {verdict}")
        lines += [f"  {misfit}" for misfit in contents.misfits[:_MISFITS_LISTED]]
        if hidden := contents.misfits[_MISFITS_LISTED:]:
            lines.append(f"  and {len(hidden)} more that --json lists")
    lines.append(f"problems        {len(contents.problems) or 'none'}")
    lines += [f"  {problem}" for problem in contents.problems]
    return "\n".join(lines)


def _weight_lines(contents: Contents, limit: int | None) -> Iterator[str]:
    tables = {
        "by weight": [
            (f"{weight.name} ({', '.join(weight.dtypes)})", weight.bytes) for weight in contents.weights
        ],
        "by module": list(contents.module_bytes.items()),
    }
    for heading, rows in tables.items():
        if not rows:
            continue
        shown = rows[:limit]
        hint = ", which --weights lists. The largest:" if len(shown) < len(rows) else ""
        yield f"{heading:<16}{len(rows)}{hint}"
        yield from (f"  {readable_size(size):>12}  {label}" for label, size in shown)


def data_text(data: ExternalData) -> str:
    parts = [f"{name} ({readable_size(size)})" for name, size in data.files.items()]
    if data.missing:
        parts.append(
            f"MISSING: no .ptd beside the program has {len(data.missing)} of its {len(data.keys)} weights"
        )
    return ", ".join(parts) or "none"


def method_rows(method: Method) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each row that describes a method, in text and on the HTML page."""
    yield from (("input", str(value)) for value in method.inputs)
    yield from (("output", str(value)) for value in method.outputs)
    planned = [f"{readable_size(size)} on {device}" for device, size in method.planned_bytes.items()]
    yield "planned", ", ".join(planned) or "none"
    operators = [f"{count} x {name}" for name, count in method.cpu_operators.items()]
    yield "CPU operators", ", ".join(operators) or "none"
    yield from (("check", check.requirement) for check in method.checks)
    for delegate in method.delegates:
        yield from _delegate_rows(delegate)


def _delegate_rows(delegate: Delegate) -> Iterator[tuple[str, str]]:
    facts = delegate.facts
    summary = facts.summary if facts else f"{counted(delegate.payload_bytes, 'byte')} that ptekit cannot read"
    yield "delegate", f"{delegate.id}, {summary}"
    specs = [f"{key} = {value}" for key, value in delegate.compile_specs.items()]
    details: dict[str, Any] = {"compile specs": specs}
    if facts:
        details.update(facts.details)
        details["approximations"] = list(facts.approximations)
        if facts.needs:
            details.update(facts.needs.rows())
        details["untried"] = _first_caution(facts.cautions)
        details["activations"] = readable_size(facts.working_bytes) if facts.working_bytes else None
    for name, value in details.items():
        if value:
            yield "", f"{name}: {_detail_text(value)}"


def _first_caution(cautions: Sequence[str]) -> str:
    if len(cautions) > 1:
        return f"{cautions[0]}, and {len(cautions) - 1} more that --json lists"
    return cautions[0] if cautions else ""


def _detail_text(detail: object) -> str:
    if isinstance(detail, Mapping):
        return ", ".join(f"{key} ({value})" for key, value in detail.items())
    if isinstance(detail, list):
        return ", ".join(map(str, detail))
    return str(detail)
