"""A backend's partitioner for ExecuTorch's standard flow."""

from collections.abc import Mapping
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
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.aliases import check_inputs_are_distinct
from ptekit.exir_ext.graph.assumptions import sizes_protected
from ptekit.exir_ext.graph.decompose import is_decomposable
from ptekit.exir_ext.graph.operators import aten_op, may_return_view
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.partition.lists import pin_listed
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.partition.report import Report
from ptekit.exir_ext.partition.sizes import touches_sizes
from ptekit.exir_ext.preprocessor import TAG_PREFIX
from ptekit.exir_ext.safeguards.cpu_calls import mend_cpu_calls, refuse_remaining_faults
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
    """Derive from this and set `backend`. `report` holds the findings on the last program partitioned.

    Options come as a dict, as keywords, or both.
    """

    backend: ClassVar[Backend]

    def __init__(self, compile_options: Mapping[str, Any] | None = None, **options: Any) -> None:
        super().__init__()
        self.options = self.backend.options.parse(dict(compile_options or {}) | options)
        self.report = Report()
        # Warnings for the next report. They are found before decomposing, if the flow allows.
        self._unchecked: list[str] | None = None
        self._judge = ConfiguredBackend(self.backend, self.options)

    @staticmethod
    def of(backend: Backend, options: Options) -> "SharedPartitioner":
        """A partitioner for any backend, from its record."""
        kind = type(f"{backend.delegate_id}Partitioner", (SharedPartitioner,), {"backend": backend})
        return kind(vars(options))

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        check_inputs_are_distinct(exported_program)
        program = with_settled_domain(exported_program)
        with sizes_protected(program):
            return self._prepared(program)

    def _prepared(self, original: ExportedProgram) -> ExportedProgram:
        program = functional_copy(original)
        pin_listed(program.graph, self.options)
        constants = programs.constants(apply_transforms(program, self.backend.transforms))
        self._unchecked = self._find_unchecked(program)
        if self.options.needs_calibration:
            self._unchecked += self.backend.calibrate(program, self.options, []) or []

        def reason_for_cpu(node: Node) -> str | None:
            verdict = self._judge.verdict(node, constants)
            return None if verdict.accepted else verdict.reason

        use_quantized_kernels(program, reason_for_cpu)
        constants |= programs.constants(program)
        mend_cpu_calls(program, reason_for_cpu)
        store_densely(program)
        return program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[OpOverload], None]:
        """The operators whose every call will be delegated: the CPU has no kernel for one left whole."""
        verdicts = self._judge.verdicts(ep)
        outside = [
            node for graph in programs.graphs(ep) for node in graph.nodes if not _accepted(verdicts, node)
        ]
        # Strides are not final yet. Where channels-last tensors may arise, `partition` could refuse anything.
        if any(map(_is_channels_last, outside)) or any(map(_asks_for_channels_last, verdicts)):
            return [], None
        plan = self._judge.plan(ep, verdicts, may_edit=False)
        refused = [node for node, verdict in plan.verdicts.items() if not verdict.accepted]
        needed_apart = set(map(aten_op, (*outside, *refused)))
        if refused and not self.backend.passes_sizes:
            # Which sizes would cross a boundary is not settled until the rest is decomposed.
            needed_apart |= {aten_op(node) for node in verdicts if touches_sizes(node)}
        whole = dict.fromkeys(map(aten_op, verdicts))
        return [
            op for op in whole if op not in needed_apart and is_decomposable(op) and not may_return_view(op)
        ], None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        self.backend.details.claim_name()
        turn_changed_parameters_into_buffers(exported_program)
        require_storable_changes(exported_program)
        require_python_arithmetic(exported_program)
        make_fixed_axes_static(exported_program)
        if self._unchecked is None:
            settled = with_settled_domain(exported_program)
            keep_empty_tensors_on_cpu(settled)
            self._unchecked = self._find_unchecked(settled)
        warnings = [*self._unchecked, *check_signature(exported_program)]
        constants = self._judge.constants_held(exported_program)
        verdicts = self._judge.verdicts(exported_program)
        for node, verdict in verdicts.items():
            neighbours = [node, *(read for read in node.all_input_nodes if read not in constants)]
            if verdict.accepted and any(map(_is_strided, neighbours)):
                verdicts[node] = _CHANNELS_LAST
        plan = self._judge.plan(exported_program, verdicts, may_edit=False)

        require_one_order(step for step in plan.steps if isinstance(step, Node))

        spec = DelegationSpec(self.backend.delegate_id, self.options.to_compile_specs())
        tags = {}
        for number, nodes in enumerate(plan.partitions):
            tag = f"{TAG_PREFIX}{self.backend.name}_{number}"
            tags[tag] = spec
            # ExecuTorch gives every other reader of a tagged constant a placeholder of its own.
            weights = [read for node in nodes for read in node.all_input_nodes if read in constants]
            # Any other mutated buffer stays outside, and is an input like the rest.
            weights += [buffer for buffer, value in plan.state.items() if value in nodes]
            for node in (*nodes, *weights):
                node.meta["delegation_tag"] = tag
        programs.keep_initial_values(exported_program)

        self.report = Report(warnings=warnings)
        self._unchecked = None
        self.report.add_plan("forward", self.backend.name, plan)
        self.report.add_small_weights(exported_program)
        self.report.add_cpu_operators("forward", (step for step in plan.steps if isinstance(step, Node)))
        refuse_remaining_faults(exported_program, {node for nodes in plan.partitions for node in nodes})
        # The next program must not find what was remembered of this one.
        self._judge = ConfiguredBackend(self.backend, self.options)
        return PartitionResult(tagged_exported_program=exported_program, partition_tags=tags)

    def _find_unchecked(self, program: ExportedProgram) -> list[str]:
        """Marks the calls that need 64 bits, and lists what the file will assume of its inputs."""
        requirements = unusual_requirements(program)
        if self._judge.narrows_int64:
            requirements += map(str, mark_wide_integers(program, {}, self._judge.may_take))
        return [
            f"the file is valid only if {each}, which only ptekit.lower makes it check"
            for each in requirements
        ]


def _accepted(verdicts: Mapping[Node, Verdict], node: Node) -> bool:
    return node in verdicts and verdicts[node].accepted


def _is_strided(node: Node) -> bool:
    return not all(map(is_contiguous, programs.tensors_of(node)))


def _is_channels_last(node: Node) -> bool:
    return _is_strided(node) and any(tensor.dim() >= 4 for tensor in programs.tensors_of(node))


def _asks_for_channels_last(node: Node) -> bool:
    return node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d)
