"""A backend's partitioner for ExecuTorch's standard flow."""

from collections.abc import Container, Mapping
from typing import Any, ClassVar

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.backend import Backend
from ptekit.exir_ext.checks.int32 import mark_wide_integers
from ptekit.exir_ext.checks.sizes import unusual_requirements
from ptekit.exir_ext.encodings.on_cpu import use_quantized_kernels
from ptekit.exir_ext.encodings.operators import is_quantized_weight
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import check_inputs_are_distinct
from ptekit.exir_ext.graph.assumptions import sizes_protected
from ptekit.exir_ext.graph.decompose import is_decomposable
from ptekit.exir_ext.graph.operators import aten_op, may_return_view
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.partition.lists import pin_listed
from ptekit.exir_ext.partition.plan import ConfiguredBackend, PartitionPlan
from ptekit.exir_ext.partition.report import Report
from ptekit.exir_ext.partition.sizes import touches_sizes
from ptekit.exir_ext.preprocessor import TAG_PREFIX
from ptekit.exir_ext.safeguards.cpu_calls import fix_cpu_calls, keep_on_cpu, refuse_remaining_faults
from ptekit.exir_ext.safeguards.dim_orders import require_one_order, store_densely
from ptekit.exir_ext.safeguards.functional import functional_copy
from ptekit.exir_ext.safeguards.ranges import with_settled_domain
from ptekit.exir_ext.safeguards.signature import check_signature
from ptekit.exir_ext.safeguards.size_arithmetic import require_python_arithmetic
from ptekit.exir_ext.safeguards.sizes import keep_empty_tensors_on_cpu, make_fixed_axes_static
from ptekit.exir_ext.safeguards.state import (
    require_storable_changes,
    turn_changed_parameters_into_buffers,
)
from ptekit.exir_ext.torch_internals import is_contiguous
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.exir_ext.verdict import Verdict

_CHANNELS_LAST = Verdict(False, "a delegate's tensors must be contiguous, and one of these is channels-last")


class SharedPartitioner(Partitioner):
    """The base of each backend's partitioner. A subclass sets `backend`.

    Options come as a dict, as keywords, or both. `report` holds the findings on the last program partitioned.
    """

    backend: ClassVar[Backend]

    def __init__(self, compile_options: Mapping[str, Any] | None = None, **options: Any) -> None:
        super().__init__()
        self.options = self.backend.options.parse(dict(compile_options or {}) | options)
        self.report = Report()
        # Warnings for the next report. They are found before decomposition, if the flow allows.
        self._unchecked_warnings: list[str] | None = None
        self._configured = ConfiguredBackend(self.backend, self.options)

    @staticmethod
    def of(backend: Backend, options: Options) -> "SharedPartitioner":
        """Returns a partitioner for any backend, from its record."""
        subclass = type(f"{backend.delegate_id}Partitioner", (SharedPartitioner,), {"backend": backend})
        return subclass(vars(options))

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Returns a functional copy, with the safeguards and the backend's transforms applied."""
        check_inputs_are_distinct(exported_program)
        program = with_settled_domain(exported_program)
        with sizes_protected(program):
            return self._prepare(program)

    def _prepare(self, original: ExportedProgram) -> ExportedProgram:
        program = functional_copy(original)
        pin_listed(program.graph, self.options)
        apply_transforms(program, self.backend.transforms)
        if self.backend.int8_costs.is_integer_only:
            self._settle_refusals(program)
        constants = programs.constants(program)
        self._unchecked_warnings = self._unchecked_requirements(program)
        if self.options.needs_calibration:
            self._unchecked_warnings += self.backend.calibrate(program, self.options, []) or []

        def reason_for_cpu(node: Node) -> str | None:
            verdict = self._configured.verdict(node, constants)
            return None if verdict.accepted else verdict.reason

        use_quantized_kernels(program, reason_for_cpu)
        constants |= programs.constants(program)
        fix_cpu_calls(program, reason_for_cpu)
        store_densely(program)
        return program

    def _settle_refusals(self, program: ExportedProgram) -> None:
        """Finds the calls that will stay on the CPU, and decomposes them, while the graph may still change.

        Later, a refused layer could get no CPU kernel for its quantized weight. ExecuTorch would also
        decompose every other call of its operator, into forms that need a float kernel.
        """
        verdicts = self._configured.verdicts_after_decomposing(program)
        plan = self._configured.plan(program, verdicts, may_edit=False)
        for node, verdict in plan.verdicts.items():
            if verdicts[node].accepted and not verdict.accepted and not is_quantized_weight(node):
                keep_on_cpu(node, verdict.reason)
        self._configured.verdicts_after_decomposing(program)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[OpOverload], None]:
        """Returns the operators whose calls will all be delegated. The CPU has no kernels for them."""
        verdicts = self._configured.verdicts(ep)
        outside = [
            node for graph in programs.graphs(ep) for node in graph.nodes if not _accepted(verdicts, node)
        ]
        # Strides are not final yet. Where channels-last tensors may arise, `partition` could refuse anything.
        if any(map(_is_channels_last, outside)) or any(map(_asks_for_channels_last, verdicts)):
            return [], None
        plan = self._configured.plan(ep, verdicts, may_edit=False)
        refused = [node for node, verdict in plan.verdicts.items() if not verdict.accepted]
        must_decompose = set(map(aten_op, (*outside, *refused)))
        if refused and not self.backend.passes_sizes:
            # Which sizes would cross a boundary is not settled until the rest is decomposed.
            must_decompose |= {aten_op(node) for node in verdicts if touches_sizes(node)}
        delegated = [op for op in dict.fromkeys(map(aten_op, verdicts)) if op not in must_decompose]
        return [op for op in delegated if is_decomposable(op) and not may_return_view(op)], None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """Tags the nodes of each partition, and fills in `report`."""
        self.backend.details.claim_name()
        turn_changed_parameters_into_buffers(exported_program)
        require_storable_changes(exported_program)
        require_python_arithmetic(exported_program)
        make_fixed_axes_static(exported_program)
        if self._unchecked_warnings is None:
            settled = with_settled_domain(exported_program)
            keep_empty_tensors_on_cpu(settled)
            self._unchecked_warnings = self._unchecked_requirements(settled)
        warnings = [*self._unchecked_warnings, *check_signature(exported_program)]
        constants = self._configured.constants_held(exported_program)
        verdicts = self._configured.verdicts(exported_program)
        for node, verdict in verdicts.items():
            neighbours = [node, *(operand for operand in node.all_input_nodes if operand not in constants)]
            if verdict.accepted and any(map(_is_non_contiguous, neighbours)):
                verdicts[node] = _CHANNELS_LAST
        plan = self._configured.plan(exported_program, verdicts, may_edit=False)
        outer_nodes = [step for step in plan.steps if isinstance(step, Node)]
        require_one_order(outer_nodes)
        tags = self._tag(plan, constants)
        programs.keep_initial_values(exported_program)

        self.report = Report(warnings=warnings)
        self._unchecked_warnings = None
        self.report.add_plan("forward", self.backend.name, plan)
        self.report.add_small_weights(exported_program)
        self.report.add_cpu_operators("forward", outer_nodes)
        refuse_remaining_faults(exported_program, {node for nodes in plan.partitions for node in nodes})
        # The next program must not reuse the verdicts that were cached for this one.
        self._configured = ConfiguredBackend(self.backend, self.options)
        return PartitionResult(tagged_exported_program=exported_program, partition_tags=tags)

    def _tag(self, plan: PartitionPlan, constants: Container[Node]) -> dict[str, DelegationSpec]:
        """Tags each partition's nodes and the weights that it holds, and returns the spec for each tag."""
        spec = DelegationSpec(self.backend.delegate_id, self.options.to_compile_specs())
        tags = {}
        for number, nodes in enumerate(plan.partitions):
            tag = f"{TAG_PREFIX}{self.backend.name}_{number}"
            tags[tag] = spec
            # ExecuTorch gives every other user of a tagged constant a placeholder of its own.
            weights = [operand for node in nodes for operand in node.all_input_nodes if operand in constants]
            # A mutated buffer that the plan does not hold stays outside, and is an input like any other.
            weights += [buffer for buffer, value in plan.state.items() if value in nodes]
            for node in (*nodes, *weights):
                node.meta["delegation_tag"] = tag
        return tags

    def _unchecked_requirements(self, program: ExportedProgram) -> list[str]:
        """Marks the calls that need 64 bits, and returns a warning for each assumption about the inputs."""
        requirements = unusual_requirements(program)
        if self._configured.narrows_int64:
            requirements += map(str, mark_wide_integers(program, {}, self._configured.may_take))
        return [
            f"the file is valid only if {requirement}, which only ptekit.lower makes it check"
            for requirement in requirements
        ]


def _accepted(verdicts: Mapping[Node, Verdict], node: Node) -> bool:
    return node in verdicts and verdicts[node].accepted


def _is_non_contiguous(node: Node) -> bool:
    return not all(map(is_contiguous, programs.tensors_of(node)))


def _is_channels_last(node: Node) -> bool:
    return _is_non_contiguous(node) and any(tensor.dim() >= 4 for tensor in programs.tensors_of(node))


def _asks_for_channels_last(node: Node) -> bool:
    return node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d)
