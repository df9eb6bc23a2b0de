"""Formats a report as the commands print it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ptekit.exir_ext.formatting import counted, readable_size
from ptekit.exir_ext.partition.findings import (
    Approximation,
    ChosenPrecisions,
    CpuOperator,
    Findings,
    InputCheck,
    LayerPrecision,
    Partition,
    StoredWeight,
)

# A heading, and a finding that goes under it.
Finding = tuple[str, Approximation | CpuOperator]

# How many of each a report lists before it abbreviates.
_OPERATORS_NAMED = 8
_MODULES_NAMED = 3
_WEIGHTS_LISTED = 12
_CHECKS_LISTED = 6


def report_text(report: Findings, detailed: bool) -> str:
    lines = list(_partitions(report.partitions, detailed))
    lines.append(f"CPU operators   {len(report.cpu_operators) or 'none'}")
    lines += _grouped(_by_reason(report.cpu_operators, detailed), detailed)
    lines += _checks(report.checks, detailed)
    lines.append(f"approximations  {len(report.approximations) or 'none'}")
    lines += _grouped(_by_description(report.approximations), detailed)
    if report.notes:
        lines.append(f"notes           {len(report.notes)}")
        lines += _grouped(_by_description(report.notes), detailed)
    lines += [f"checkpoint      {line}" for line in report.checkpoint]
    lines += _weights(report.weights, detailed)
    if report.precision:
        lines += _precision(report.precision, detailed)
    if report.transfers:
        lines.append(f"transfers       {len(report.transfers)} per call")
        for item in report.transfers:
            lines.append(f"  {item.bytes} bytes, {item.source} to {item.destination}: {item.cause}")
    if report.needs:
        lines += [f"{label:<16}{text}" for label, text in report.needs.rows().items()]
    if report.tokenizer:
        lines.append(f"tokenizer       {report.tokenizer}")
    lines += [f"warning         {warning}" for warning in report.warnings]
    if report.size_bytes is not None:
        data = f", and {readable_size(report.data_bytes)} of weights beside it" if report.data_bytes else ""
        lines.append(f"size            {readable_size(report.size_bytes)}{data}")
    return "\n".join(lines)


def _partitions(partitions: list[Partition], detailed: bool) -> Iterator[str]:
    delegated = sum(sum(partition.operators.values()) for partition in partitions)
    backends = ", ".join(dict.fromkeys(partition.backend for partition in partitions))
    summary = f" ({backends}, {counted(delegated, 'operator')})" if backends else ""
    yield f"partitions      {len(partitions)}{summary}"
    if detailed:
        for partition in partitions:
            yield from _partition(partition)


def _partition(partition: Partition) -> Iterator[str]:
    operators = Counter(partition.operators)
    sizes = ((partition.bytes_in, "in"), (partition.bytes_out, "out"))
    crossing = "".join(
        f", {readable_size(size)} {direction}" for size, direction in sizes if size is not None
    )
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
    """Yields a line for each weight or, if there are many, for each encoding with its largest error."""
    if not weights:
        return
    yield f"weights         {len(weights)}, in {readable_size(sum(weight.bytes for weight in weights))}"
    lists_each = detailed or len(weights) <= _WEIGHTS_LISTED
    groups = defaultdict(list)
    for position, weight in enumerate(weights):
        groups[position if lists_each else (weight.encoding, weight.note)].append(weight)
    for group in groups.values():
        worst = max(group, key=lambda weight: weight.error or 0)
        size = sum(weight.bytes for weight in group)
        label = f"{worst.name}: " if len(group) == 1 else f"{len(group)} x "
        text = f"  {label}{worst.encoding}, {readable_size(size)}"
        if worst.error:
            text += f", error {worst.error:.1e}"
            if len(group) > 1:
                text += f" at most, in {worst.name}"
        if worst.note:
            text += f" ({worst.note})"
        yield text


def _precision(chosen: ChosenPrecisions, detailed: bool) -> Iterator[str]:
    """Yields the held-out loss, and a line for each layer or, if there are many, for each kind of choice."""
    seen = counted(chosen.calibration_calls, "call")
    yield f"precision       chosen on {seen}, for max_loss={chosen.max_loss:g}"
    lists_each = detailed or len(chosen.layers) <= _WEIGHTS_LISTED
    groups: dict[object, list[LayerPrecision]] = defaultdict(list)
    for position, layer in enumerate(chosen.layers):
        groups[position if lists_each else (layer.weight, layer.activations)].append(layer)
    for first, *others in groups.values():
        group = [first, *others]
        label = f"{len(group)} x " if others else f"{first.name}: "
        weight = f"{first.weight} weight, " if first.weight else ""
        sizes = {
            "weights": sum(layer.saved_weight_bytes for layer in group),
            "activations": sum(layer.saved_activation_bytes for layer in group),
        }
        saved = " and ".join(f"{readable_size(size)} of {kind}" for kind, size in sizes.items() if size)
        effects = f"; saves {saved}, loses {sum(layer.loss for layer in group):.1e}" if saved else ""
        yield f"  {label}{weight}{first.activations} activations{effects}"
    text = f"{chosen.held_out_loss:.2g} ({chosen.measure}) on {counted(chosen.held_out_calls, 'call')}"
    text += f", or {chosen.loss_bound:.2g} with its margin"
    if chosen.top_1_disagreement is not None:
        text += f"; top-1 agreement {1 - chosen.top_1_disagreement:.1%}"
    yield f"held-out loss   {text}"


def _by_reason(calls: list[CpuOperator], detailed: bool) -> list[Finding]:
    """Gives each CPU call a heading. Unless `detailed`, a reason for many operators has a single one."""
    operators = defaultdict(set)
    for call in calls:
        operators[call.reason].add(call.operator)
    findings: list[Finding] = []
    for call in calls:
        is_named = detailed or len(operators[call.reason]) <= _OPERATORS_NAMED
        findings.append((f"{call.operator if is_named else 'operators'}: {call.reason}", call))
    return findings


def _by_description(approximations: list[Approximation]) -> list[Finding]:
    """Gives each approximation a heading. One that affects many operators, such as fp16, has a single one."""
    operators = defaultdict(set)
    for item in approximations:
        operators[item.description].add(item.operator)
    findings: list[Finding] = []
    for item in approximations:
        subject = item.operator if len(operators[item.description]) == 1 else "operators"
        findings.append((f"{subject}: {item.description}", item))
    return findings


def _grouped(findings: list[Finding], detailed: bool) -> Iterator[str]:
    """Yields a line for each heading, then its first source line or, if `detailed`, each with its modules."""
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
