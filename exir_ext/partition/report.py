"""What runs where, and why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from executorch.exir.delegate import executorch_call_delegate
from torch.fx import Node

from ptekit.exir_ext.device import Transfer
from ptekit.exir_ext.graph.operators import aten_op, display_name, is_getitem
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.provenance import module_path, source_line
from ptekit.exir_ext.partition.plan import Plan

_REFUSALS = "ptekit_refusals"


@dataclass(frozen=True)
class Partition:
    method: str
    backend: str
    operators: dict[str, int]


@dataclass(frozen=True)
class CpuOperator:
    method: str
    operator: str
    reason: str
    module: str
    source: str


@dataclass(frozen=True)
class Approximation:
    method: str
    operator: str
    description: str
    module: str
    source: str


@dataclass
class Report:
    partitions: list[Partition] = field(default_factory=list)
    cpu_operators: list[CpuOperator] = field(default_factory=list)
    approximations: list[Approximation] = field(default_factory=list)
    # Like approximations in form, but exact.
    notes: list[Approximation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # These are known once the program is emitted, which a partitioner never sees.
    transfers: list[Transfer] = field(default_factory=list)
    size_bytes: int | None = None
    # Of the weights that are in `.ptd` files.
    data_bytes: int = 0

    def add_plan(self, method: str, backend: str, plan: Plan) -> None:
        """Lists the partitions. Refusals stay on their nodes, since a later backend may still take them."""
        for node, verdict in plan.verdicts.items():
            if not verdict.accepted:
                node.meta[_REFUSALS] = {**node.meta.get(_REFUSALS, {}), backend: verdict.reason}
        for nodes in plan.partitions:
            calls = [node for node in nodes if node in plan.verdicts]
            self.add_partition(method, backend, calls)
            for node in calls:
                verdict = plan.verdicts[node]
                self.approximations += [_finding(method, node, text) for text in verdict.approximations]
                self.notes += [_finding(method, node, text) for text in verdict.notes]

    def add_partition(self, method: str, backend: str, nodes: Iterable[Node]) -> None:
        names = (_name(node) for node in nodes if node.op == "call_function" and not is_getitem(node))
        self.partitions.append(Partition(method, backend, dict(Counter(names))))

    def add_cpu_operators(self, method: str, nodes: Iterable[Node]) -> None:
        """Lists those of the outer program's nodes that compute tensors."""
        self.cpu_operators += [
            CpuOperator(method, _name(node), _reason(node), module_path(node), source_line(node))
            for node in nodes
            if node.op == "call_function"
            and tensors_of(node)
            and not is_getitem(node)
            and not _is_delegate(node)
        ]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        delegated = sum(sum(partition.operators.values()) for partition in self.partitions)
        backends = ", ".join(dict.fromkeys(partition.backend for partition in self.partitions))
        operators = f"{delegated} operator{'' if delegated == 1 else 's'}"
        lines = [
            f"partitions      {len(self.partitions)}" + (f" ({backends}, {operators})" if backends else ""),
            f"CPU operators   {len(self.cpu_operators) or 'none'}",
            *_grouped([(item.operator, item.reason, item.source) for item in self.cpu_operators]),
            f"approximations  {len(self.approximations) or 'none'}",
            *_grouped(_by_description(self.approximations)),
            *([f"notes           {len(self.notes)}"] if self.notes else []),
            *_grouped(_by_description(self.notes)),
            *([f"transfers       {len(self.transfers)} per call"] if self.transfers else []),
            *(
                f"  {item.bytes} bytes, {item.source} to {item.destination}: {item.cause}"
                for item in self.transfers
            ),
            *(f"warning         {warning}" for warning in self.warnings),
        ]
        if self.size_bytes is not None:
            data = f", and {readable_size(self.data_bytes)} of weights beside it" if self.data_bytes else ""
            lines.append(f"size            {readable_size(self.size_bytes)}{data}")
        return "\n".join(lines)


def readable_size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 100_000 else f"{size} bytes"


def _name(node: Node) -> str:
    return display_name(aten_op(node))


def _finding(method: str, node: Node, description: str) -> Approximation:
    return Approximation(method, _name(node), description, module_path(node), source_line(node))


def _reason(node: Node) -> str:
    refusals = node.meta.get(_REFUSALS, {})
    if len(refusals) == 1:
        return next(iter(refusals.values()))
    return (
        "; ".join(f"{backend}: {reason}" for backend, reason in refusals.items()) or "no partitioner took it"
    )


def _is_delegate(node: Node) -> bool:
    return node.target is executorch_call_delegate


def _by_description(approximations: list[Approximation]) -> list[tuple[str, str, str]]:
    """One that touches many operators, such as half precision, is a single finding."""
    operators: dict[str, set[str]] = {}
    for item in approximations:
        operators.setdefault(item.description, set()).add(item.operator)
    return [
        (
            item.operator if len(operators[item.description]) == 1 else "operators",
            item.description,
            item.source,
        )
        for item in approximations
    ]


def _grouped(findings: list[tuple[str, str, str]]) -> list[str]:
    """A line for each operator and cause, and one for the first place where it occurs."""
    sources: dict[tuple[str, str], list[str]] = {}
    for operator, cause, source in findings:
        sources.setdefault((operator, cause), []).append(source)
    lines = []
    for (operator, cause), places in sources.items():
        lines.append(f"  {len(places)} x {operator}: {cause}")
        if places[0]:
            lines.append(f"      {'first ' if len(set(places)) > 1 else ''}at {places[0]}")
    return lines
