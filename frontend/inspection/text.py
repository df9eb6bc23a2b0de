"""An inspection as the command prints it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ptekit.exir_ext.wording import counted, readable_size
from ptekit.frontend.records.contents import Contents, Delegate, ExternalData, Method

_MISFITS_LISTED = _WEIGHTS_LISTED = 5


def inspection_text(found: Contents, calls: bool, weights: bool) -> str:
    lines = [f"{found.file}: {readable_size(found.size_bytes)}"]
    lines += [f"  {readable_size(size):>12}  {use}" for use, size in found.sizes.items()]
    lines.append(f"data files      {data_text(found.external_data)}")
    lines += _weight_lines(found, None if weights else _WEIGHTS_LISTED)
    for method in found.methods:
        lines += [
            f"method          {method.name}",
            *(f"  {label:<14}{text}" for label, text in method_rows(method)),
        ]
        lines += [
            f"  {number:>5} {step.place}  {step.name} -> {step.result}"
            for number, step in enumerate(method.steps)
            if calls
        ]
    if found.target:
        lines.append(f"target          {found.target}: it {'does not fit' if found.misfits else 'fits'}")
        lines += [f"  {each}" for each in found.misfits[:_MISFITS_LISTED]]
        if (rest := len(found.misfits) - _MISFITS_LISTED) > 0:
            lines.append(f"  and {rest} more that --json lists")
    return "\n".join(
        [
            *lines,
            f"problems        {len(found.problems) or 'none'}",
            *(f"  {each}" for each in found.problems),
        ]
    )


def _weight_lines(found: Contents, most: int | None) -> Iterator[str]:
    rows = {
        "by weight": [(f"{each.name} ({', '.join(each.dtypes)})", each.bytes) for each in found.weights],
        "by module": list(found.module_bytes.items()),
    }
    for heading, sizes in rows.items():
        if sizes:
            yield f"{heading:<16}{len(sizes)}" + ", which --weights lists. The largest:" * (
                sizes[:most] != sizes
            )
            yield from (f"  {readable_size(size):>12}  {label}" for label, size in sizes[:most])


def data_text(data: ExternalData) -> str:
    parts = [f"{name} ({readable_size(size)})" for name, size in data.files.items()]
    if data.missing:
        parts.append(
            f"MISSING: no .ptd beside the program has {len(data.missing)} of its {len(data.keys)} weights"
        )
    return ", ".join(parts) or "none"


def method_rows(method: Method) -> Iterator[tuple[str, str]]:
    yield from (("input", str(value)) for value in method.inputs)
    yield from (("output", str(value)) for value in method.outputs)
    yield (
        "planned",
        ", ".join(f"{readable_size(size)} on {device}" for device, size in method.planned_bytes.items())
        or "none",
    )
    yield "CPU operators", _listed(method.cpu_operators, "{1} x {0}") or "none"
    yield from (("check", check.requirement) for check in method.checks)
    for delegate in method.delegates:
        yield from _delegate_rows(delegate)


def _delegate_rows(delegate: Delegate) -> Iterator[tuple[str, str]]:
    facts = delegate.facts
    summary = facts.summary if facts else f"{counted(delegate.payload_bytes, 'byte')} that ptekit cannot read"
    yield "delegate", f"{delegate.id}, {summary}"
    details: dict[str, Any] = {"compile specs": delegate.compile_specs}
    if facts:
        details |= {**facts.details, "approximations": list(facts.approximations)}
        details |= facts.needs.rows() if facts.needs else {}
        details["untried"] = _untried(facts.cautions)
        details["activations"] = facts.working_bytes and readable_size(facts.working_bytes)
    yield from (
        ("", f"{name}: {_listed(value, '{0} = {1}' if name == 'compile specs' else '{0} ({1})')}")
        for name, value in details.items()
        if value
    )


def _untried(cautions: Sequence[str]) -> str:
    more = f", and {len(cautions) - 1} more that --json lists" if len(cautions) > 1 else ""
    return cautions[0] + more if cautions else ""


def _listed(value: Any, pair: str) -> str:
    if isinstance(value, Mapping):
        return ", ".join(pair.format(*item) for item in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
