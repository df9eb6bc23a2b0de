"""The report of an export: what runs where, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from executorch.exir.delegate import executorch_call_delegate
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.checks.anchors import is_copy_for_a_check
from ptekit.exir_ext.checks.kinds import Check
from ptekit.exir_ext.device import Transfer
from ptekit.exir_ext.encodings.layers import layer_of, weight_name
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten, aten_op, display_name, is_getitem
from ptekit.exir_ext.graph.programs import graphs, tensors_of
from ptekit.exir_ext.graph.provenance import (
    approximations_of,
    mark,
    marked,
    module_path,
    notes_of,
    source_line,
)
from ptekit.exir_ext.kernels.needs import is_built_in
from ptekit.exir_ext.partition.cost import bytes_of
from ptekit.exir_ext.partition.findings import (
    Approximation,
    CpuOperator,
    Findings,
    InputCheck,
    Partition,
    StoredWeight,
)
from ptekit.exir_ext.partition.plan import PartitionPlan
from ptekit.exir_ext.partition.report_text import report_text
from ptekit.exir_ext.safeguards.cpu_calls import reason_kept_on_cpu
from ptekit.exir_ext.transforms.constant_folding import WIDENED

# The meta key of a node's refusals: the reason that each backend gave, by the backend's name.
_REFUSALS = "ptekit_refusals"
# The key of the mark that has the position of a call's entry in `cpu_operators`.
_LISTED_AS = "ptekit_listed_as"
_WIDENED = "it reads integers in a form that cannot be kept, so they are stored as floats"


class Report(Findings):
    """The findings of an export, with the methods that gather and print them."""

    def add_plan(self, method: str, backend: str, plan: PartitionPlan) -> None:
        """Lists the partitions. Refusals stay on their nodes, since a later backend may still take them."""
        for node, verdict in plan.verdicts.items():
            if not verdict.accepted:
                node.meta[_REFUSALS] = {**node.meta.get(_REFUSALS, {}), backend: verdict.reason}
        self.transfers += [replace(transfer, method=method) for transfer in plan.transfers]
        for nodes in plan.partitions:
            calls = [node for node in nodes if node in plan.verdicts]
            self.add_partition(method, backend, calls, *map(bytes_of, plan.boundary(nodes)))
            for node in calls:
                verdict = plan.verdicts[node]
                self.approximations += [_finding(method, node, text) for text in verdict.approximations]
                self.notes += [_finding(method, node, text) for text in verdict.notes]
                self._add_rewritten(method, node)

    def add_notes(self, method: str, notes: Iterable[tuple[Node, str]]) -> None:
        self.notes += [_finding(method, *note) for note in notes]

    def add_small_weights(self, program: ExportedProgram) -> None:
        """Lists the weights that a program came with already quantized, unless they are listed."""
        constants = programs.constants(program)
        specs = programs.input_specs(program)
        listed_modules = {module for weight in self.weights for module in weight.modules}
        # The `dequantize` calls of each weight, by the node of its values.
        dequantizations: dict[Any, list[Node]] = defaultdict(list)
        for node in program.graph.nodes:
            if packed_in(node, constants):
                dequantizations[node.args[0]].append(node)
        for nodes in dequantizations.values():
            modules = tuple(dict.fromkeys(map(module_path, nodes)))
            packed = packed_in(nodes[0], constants)
            if packed and not listed_modules.issuperset(modules):
                name = weight_name(nodes[0], specs)
                self.weights.append(StoredWeight(name, modules, packed.encoding, packed.bytes, error=None))

    def count_fp16_scales(self, program: ExportedProgram, calls: Sequence[Node]) -> None:
        """Corrects the sizes of these layers' weights, which were listed with float32 scales."""
        constants = programs.constants(program) if calls else {}
        sizes = {
            (module_path(layer.call), packed.bytes): packed.bytes_with_fp16_scales
            for layer in filter(None, map(layer_of, calls))
            if (packed := packed_in(layer.weight, constants))
        }
        for position, weight in enumerate(self.weights):
            size = min(sizes.get((module, weight.bytes), weight.bytes) for module in weight.modules or [""])
            self.weights[position] = replace(weight, bytes=size)

    def _add_rewritten(self, method: str, node: Node) -> None:
        """Lists what transforms have done to a call, wherever it runs."""
        self.approximations += [_finding(method, node, text) for text in approximations_of(node)]
        self.notes += [_finding(method, node, text) for text in notes_of(node)]
        if any(WIDENED in operand.meta for operand in node.all_input_nodes):
            self.notes.append(_finding(method, node, _WIDENED))

    def add_partition(self, method: str, backend: str, nodes: Iterable[Node], *crossing: int) -> None:
        """Lists a partition. `crossing` has the bytes that enter and leave it, if they are known."""
        names = (_name(node) for node in nodes if node.op == "call_function" and not is_getitem(node))
        self.partitions.append(Partition(method, backend, dict(Counter(names)), *crossing))

    def add_cpu_operators(self, method: str, nodes: Iterable[Node]) -> None:
        """Lists those of the outer program's nodes that compute tensors."""
        for node in nodes:
            if node.op != "call_function" or not tensors_of(node) or is_getitem(node) or _is_delegate(node):
                continue
            self.cpu_operators.append(
                CpuOperator(method, _name(node), _reason(node), module_path(node), source_line(node))
            )
            self._add_rewritten(method, node)
            mark(node, _LISTED_AS, str(len(self.cpu_operators) - 1))

    def add_emitted_calls(self, method: str, emitted: ExportedProgram) -> None:
        """Lists the kernel calls that arose after partitioning, so that none in the file is left out."""
        by_entry: dict[str | None, list[Node]] = defaultdict(list)
        for graph in graphs(emitted):
            for node in filter(_calls_a_cpu_kernel, graph.nodes):
                by_entry[marked(node, _LISTED_AS)].append(node)
        for position, nodes in by_entry.items():
            if position:
                entry = self.cpu_operators[int(position)]
                # The entry itself stands for the last of its calls, which gives its result.
                reasons = dict.fromkeys(nodes[:-1], f"it serves {entry.operator}: {entry.reason}")
            else:
                reasons = {node: _why_emitted(node, emitted) for node in nodes}
            for node, reason in reasons.items():
                self.cpu_operators.append(
                    CpuOperator(method, _functional_name(node), reason, module_path(node), source_line(node))
                )

    def add_transfers(self, transfers: Sequence[Transfer]) -> None:
        """Lists the copies around the report's partitions. A decoder's further methods only repeat those."""
        methods = {partition.method for partition in self.partitions}
        self.transfers += [transfer for transfer in transfers if transfer.method in methods]

    def add_checks(self, checks: Mapping[str, Sequence[Check]]) -> None:
        for method, method_checks in checks.items():
            self.checks += [InputCheck(method, check.requirement, check.kernel) for check in method_checks]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def require_full(self) -> None:
        """Raises if anything stays on the CPU."""
        if count := len(self.cpu_operators):
            first = self.cpu_operators[0]
            where = f" at {first.source}" if first.source else ""
            raise PtekitError(
                f"{counted(count, 'operator')} would stay on the CPU, "
                f"first {first.operator}{where}: {first.reason}"
            )

    def text(self, *, detailed: bool = False) -> str:
        """Formats the report. `detailed` adds each partition, and every place where a finding arises."""
        return report_text(self, detailed)

    def __str__(self) -> str:
        return self.text()


def _name(node: Node) -> str:
    return display_name(aten_op(node))


def _finding(method: str, node: Node, description: str) -> Approximation:
    return Approximation(method, _name(node), description, module_path(node), source_line(node))


def _reason(node: Node) -> str:
    refusals = node.meta.get(_REFUSALS, {})
    if not refusals:
        return reason_kept_on_cpu(node) or "no partitioner took it"
    if len(refusals) == 1:
        return next(iter(refusals.values()))
    return "; ".join(f"{backend}: {reason}" for backend, reason in refusals.items())


def _calls_a_cpu_kernel(node: Node) -> bool:
    """Says whether an emitted node counts as a CPU operator. A copy to or from a device is a transfer."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace == "et_copy" or is_built_in(op.name()):
        return False
    return not is_copy_for_a_check(node)


def _why_emitted(node: Node, emitted: ExportedProgram) -> str:
    if node.graph is not emitted.graph:
        return "it is inside control flow"
    if node.target is aten.copy_.default:
        return "it stores a change to an input, or to state that no delegate holds"
    if str(node.target).startswith("dim_order_ops"):
        return "it changes a tensor's order in memory: a delegate takes no channels-last tensor"
    return "ExecuTorch's passes add it"


def _functional_name(node: Node) -> str:
    """Returns the name of the functional operator whose `out` variant an emitted node calls."""
    return str(node.target).removesuffix("_out").replace(".out", ".default")


def _is_delegate(node: Node) -> bool:
    return node.target is executorch_call_delegate
