"""A report as the commands print it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ptekit.exir_ext.partition.findings import (
    Approximation,
    CpuOperator,
    Findings,
    InputCheck,
    Partition,
    StoredWeight,
)
from ptekit.exir_ext.wording import counted, readable_size

# A heading, and a finding that goes under it.
Finding = tuple[str, Approximation | CpuOperator]

_MODULES_NAMED = 3
_WEIGHTS_LISTED = 12
_CHECKS_LISTED = 6


def report_text(report: Findings, detailed: bool) -> str:
    delegated = sum(sum(partition.operators.values()) for partition in report.partitions)
    backends = ", ".join(dict.fromkeys(partition.backend for partition in report.partitions))
    lines = [
        f"partitions      {len(report.partitions)}"
        + (f" ({backends}, {counted(delegated, 'operator')})" if backends else ""),
        *(line for partition in report.partitions if detailed for line in _partition(partition)),
        f"CPU operators   {len(report.cpu_operators) or 'none'}",
        *_grouped([(f"{item.operator}: {item.reason}", item) for item in report.cpu_operators], detailed),
        *_checks(report.checks, detailed),
        f"approximations  {len(report.approximations) or 'none'}",
        *_grouped(_by_description(report.approximations), detailed),
        *([f"notes           {len(report.notes)}"] if report.notes else []),
        *_grouped(_by_description(report.notes), detailed),
        *_weights(report.weights, detailed),
        *([f"transfers       {len(report.transfers)} per call"] if report.transfers else []),
        *(
            f"  {item.bytes} bytes, {item.source} to {item.destination}: {item.cause}"
            for item in report.transfers
        ),
        *(f"{label:<16}{text}" for label, text in (report.needs.rows() if report.needs else {}).items()),
        *(f"warning         {warning}" for warning in report.warnings),
    ]
    if report.size_bytes is not None:
        data = f", and {readable_size(report.data_bytes)} of weights beside it" if report.data_bytes else ""
        lines.append(f"size            {readable_size(report.size_bytes)}{data}")
    return "\n".join(lines)


def _partition(partition: Partition) -> Iterator[str]:
    operators = Counter(partition.operators)
    sizes = ((partition.bytes_in, "in"), (partition.bytes_out, "out"))
    crossing = "".join(f", {readable_size(size)} {way}" for size, way in sizes if size is not None)
    yield f"  {partition.backend} in {partition.method}: {counted(operators.total(), 'operator')}{crossing}"
    yield "      " + ", ".join(f"{count} x {name}" for name, count in operators.most_common())


def _checks(checks: list[InputCheck], detailed: bool) -> Iterator[str]:
    if not checks:
        return
    kernels = sorted({check.kernel for check in checks if check.kernel})
    yield f"checks          {len(checks)}, with {' and '.join(kernels) or 'no CPU kernel'}"
    has_several_methods = len({check.method for check in checks}) > 1
    listed = checks if detailed else checks[:_CHECKS_LISTED]
    for check in listed:
        yield f"  in {check.method}, {check.requirement}" if has_several_methods else f"  {check.requirement}"
    if len(listed) < len(checks):
        yield f"  and {len(checks) - len(listed)} more"


def _weights(weights: list[StoredWeight], detailed: bool) -> Iterator[str]:
    """Each of them or, of many, a line for each encoding with the one that lost most."""
    if not weights:
        return
    yield f"weights         {len(weights)}, in {readable_size(sum(each.bytes for each in weights))}"
    groups = defaultdict(list)
    for position, weight in enumerate(weights):
        is_alone = detailed or len(weights) <= _WEIGHTS_LISTED
        groups[position if is_alone else (weight.encoding, weight.note)].append(weight)
    for group in groups.values():
        worst, size = max(group, key=lambda each: each.error or 0), sum(each.bytes for each in group)
        label = f"{worst.name}: " if len(group) == 1 else f"{len(group)} x "
        text = f"{label}{worst.encoding}, {readable_size(size)}"
        if worst.error:
            text += f", error {worst.error:.1e}" + f" at most, in {worst.name}" * (len(group) > 1)
        yield f"  {text}{worst.note and f' ({worst.note})'}"


def _by_description(approximations: list[Approximation]) -> list[Finding]:
    """One that touches many operators, such as half precision, is a single finding."""
    operators = defaultdict(set)
    for item in approximations:
        operators[item.description].add(item.operator)
    return [
        (
            f"{item.operator if len(operators[item.description]) == 1 else 'operators'}: {item.description}",
            item,
        )
        for item in approximations
    ]


def _grouped(findings: list[Finding], detailed: bool) -> Iterator[str]:
    """A line for each heading, then its first source line, or else each with its modules."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for heading, item in findings:
        groups[heading][item.source].append(item.module)
    for heading, places in groups.items():
        yield f"  {sum(map(len, places.values()))} x {heading}"
        if not detailed:
            if source := next(iter(places)):
                yield f"      {'first ' if len(places) > 1 else ''}at {source}"
            continue
        for source, modules in places.items():
            if source:
                yield f"      at {source}"
            if named := list(dict.fromkeys(filter(None, modules))):
                more = f" and {len(named) - _MODULES_NAMED} more" if len(named) > _MODULES_NAMED else ""
                yield f"        in {', '.join(named[:_MODULES_NAMED])}{more}"
