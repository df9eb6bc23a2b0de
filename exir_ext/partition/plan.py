"""A verdict for every call of a program, and the partitions that follow from them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch._ops import HigherOrderOperator
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from ptekit.exir_ext.backend import Backend
from ptekit.exir_ext.checks.anchors import anchor
from ptekit.exir_ext.checks.int32 import needs_64_bits
from ptekit.exir_ext.device import Device, Transfer, target_device
from ptekit.exir_ext.encodings.operators import is_small_weight
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.forms import FORMS
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.decompose import definition, inline
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.fallbacks import fallback_decomposition, pieces
from ptekit.exir_ext.graph.likeness import likeness_of
from ptekit.exir_ext.graph.operators import aten_op, first_input, is_getitem
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.partition.cost import not_worth_crossing
from ptekit.exir_ext.partition.grouping import Step, schedule
from ptekit.exir_ext.partition.lists import objection, pin_listed
from ptekit.exir_ext.partition.sizes import recompute_sizes, sizes_at_boundaries
from ptekit.exir_ext.partition.state import divide_state
from ptekit.exir_ext.safeguards.cpu_calls import reason_to_stay
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.exir_ext.verdict import CachingVerdict, Verdict, VerdictFunction

_SIZE_CROSSES = Verdict(
    False, "it would take a size across the boundary of a delegate that passes only tensors"
)


@dataclass(frozen=True)
class PartitionPlan:
    verdicts: dict[Node, Verdict]
    steps: list[Step]
    # The mutated buffers that go into a partition, each with its next value.
    state: dict[Node, Node] = field(default_factory=dict)
    # Those, and the constants that do.
    held: frozenset[Node] = frozenset()
    # Of the other mutated buffers, where the outer program does not show them.
    transfers: tuple[Transfer, ...] = ()

    @property
    def partitions(self) -> list[list[Node]]:
        return [step for step in self.steps if isinstance(step, list)]

    def boundary(self, partition: list[Node]) -> tuple[list[Node], list[Node]]:
        """What enters a partition on each call, and what leaves it."""
        members = set(partition)
        reads = dict.fromkeys(
            read for node in partition for read in node.all_input_nodes if read not in members
        )
        updates = Counter(self.state.values())

        def leaves(node: Node) -> bool:
            readers = [user for user in node.users if user not in members]
            if node in updates and [user.op for user in readers] == ["output"]:
                return programs.outputs(node.graph).count(node) > updates[node]
            return bool(readers)

        return [read for read in reads if read not in self.held], list(filter(leaves, partition))


@dataclass(frozen=True)
class ConfiguredBackend:
    """A backend with its options. Use one for one export, since it may remember its verdicts."""

    backend: Backend
    options: Options

    @property
    def device(self) -> Device:
        return target_device(self.options.to_compile_specs())

    @property
    def narrows_int64(self) -> bool:
        return self.backend.narrows_int64(self.options)

    def may_take(self, node: Node) -> bool:
        """Says whether a call, or a piece of it, could be delegated. The verdict comes later."""
        return not (objection(node, self.options) or reason_to_stay(node))

    @cached_property
    def _backend_verdict(self) -> VerdictFunction:
        verdict = self.backend.verdict
        return verdict.start() if isinstance(verdict, CachingVerdict) else verdict

    @cached_property
    def _unused_forms(self) -> dict[object, GraphModule | None]:
        """By the likeness of the call. Tracing one takes far longer than judging it."""
        return {}

    def constants_held(self, program: ExportedProgram) -> dict[Node, torch.Tensor]:
        """The weights that go into a partition with their readers."""
        return programs.constants(program) if self.backend.holds_constants else {}

    def verdict(self, node: Node, constants: Mapping[Node, torch.Tensor]) -> Verdict:
        if reason := objection(node, self.options) or reason_to_stay(node):
            return Verdict(False, reason)
        if self.narrows_int64 and (reason := needs_64_bits(node)):
            return Verdict(False, reason)
        if aten_op(node) is anchor:
            return Verdict(False, "it is a check")
        if isinstance(aten_op(node), HigherOrderOperator):
            why = (
                ""
                if self.device.is_host
                else ": ExecuTorch plans branches in CPU memory, so none holds a device delegate"
            )
            return Verdict(False, f"control flow stays on the CPU, with all that is inside it{why}")
        try:
            return self._backend_verdict(node, constants, self.options)
        except PtekitError:
            raise
        except Exception as error:
            raise PtekitError(
                f"backend {self.backend.name} failed to judge {describe(node)}: {first_line(error)}"
            ) from error

    def verdicts(self, program: ExportedProgram) -> dict[Node, Verdict]:
        """Judges a program as it stands."""
        if wrapped := self.backend.wraps:
            found = wrapped.verdicts(program)
            reasons = {node: objection(node, self.options) or reason_to_stay(node) for node in found}
            return found | {node: Verdict(False, reason) for node, reason in reasons.items() if reason}
        constants = programs.constants(program)
        return {node: self.verdict(node, constants) for node in _calls(program.graph)}

    def verdicts_after_decomposing(self, program: ExportedProgram) -> dict[Node, Verdict]:
        """Judges a program, breaking up each refused call in place and judging its pieces in turn."""
        verdicts, has_pieces = self._decompose_refused(program)
        if has_pieces:
            # Some pieces are arithmetic on constants, such as the indices of a reflection.
            pin_listed(program.graph, self.options)
            apply_transforms(program, self.backend.transforms)
            verdicts, _ = self._decompose_refused(program)
        return verdicts

    def plan(
        self, program: ExportedProgram, verdicts: dict[Node, Verdict], *, may_edit: bool
    ) -> PartitionPlan:
        plan = plan_partitions(program.graph, verdicts)
        if not self.backend.passes_sizes:
            if may_edit:
                plan = PartitionPlan(plan.verdicts, recompute_sizes(program.graph, plan.steps, plan.verdicts))
            while crossing := sizes_at_boundaries(plan.partitions):
                plan = plan_partitions(program.graph, plan.verdicts | dict.fromkeys(crossing, _SIZE_CROSSES))
        while stranded := self._at_closed_boundaries(program, plan):
            plan = plan_partitions(program.graph, plan.verdicts | stranded)
        if may_edit and self.backend.crossing_cost and not self.options.keep_small_partitions:
            held = frozenset({*self.constants_held(program), *programs.mutated_weights(program)})
            crossings = [
                (nodes, PartitionPlan({}, [], held=held).boundary(nodes)) for nodes in plan.partitions
            ]
            if islands := not_worth_crossing(crossings, self.backend.crossing_cost):
                plan = plan_partitions(
                    program.graph,
                    plan.verdicts | {node: islands[node] for node in islands if node in plan.verdicts},
                )
        state, transfers = divide_state(
            program, plan.partitions, self.backend, self.options, is_standard_flow=not may_edit
        )
        held = frozenset({*state, *self.constants_held(program)})
        return PartitionPlan(plan.verdicts, plan.steps, state, held, transfers if self.device.is_host else ())

    def _at_closed_boundaries(self, program: ExportedProgram, plan: PartitionPlan) -> dict[Node, Verdict]:
        """Refuses the calls that would take a tensor across a boundary which it cannot cross."""
        if not (reason_for := self.backend.reason_not_to_cross):
            return {}
        held, refused = self.constants_held(program), dict[Node, Verdict]()
        for partition in plan.partitions:
            entering, leaving = plan.boundary(partition)
            for node in (node for node in (*entering, *leaving) if node not in held):
                reasons = (reason_for(tensor, self.options) for tensor in programs.tensors_of(node))
                if reason := next(filter(None, reasons), None):
                    maker = first_input(node) if is_getitem(node) else node
                    calls = [maker] if node in leaving else set(node.users).intersection(partition)
                    refused |= dict.fromkeys(calls, Verdict(False, reason))
        return refused

    def _decompose_refused(self, program: ExportedProgram) -> tuple[dict[Node, Verdict], bool]:
        editor = Editor(program)
        verdicts = {}
        pending = _calls(program.graph)[::-1]
        changed = False
        while pending:
            node = pending.pop()
            if is_erased(node) or is_getitem(node):
                continue
            verdicts[node] = self.verdict(node, editor.constants)
            if not verdicts[node].accepted and (traced := self._replacement(node, editor)):
                pending += reversed(inline(editor, node, traced))
                changed = True
        if changed:
            editor.commit()
        return {node: verdicts[node] for node in _calls(program.graph)}, changed

    def _replacement(self, node: Node, editor: Editor) -> GraphModule | None:
        # A form of ptekit's is there because the usual definition, if any, serves a GPU badly.
        if aten_op(node) in FORMS:
            return self._other_form(node, editor) or definition(node)
        return definition(node) or self._other_form(node, editor)

    def _other_form(self, node: Node, editor: Editor) -> GraphModule | None:
        """Half of one on the CPU would be slower than the call itself."""
        if not (self.backend.takes_other_forms and self.may_take(node)) or needs_64_bits(node):
            return None
        unused, likeness = self._unused_forms, likeness_of(node, editor.constants)
        traced = unused.pop(likeness) if likeness in unused else fallback_decomposition(node)
        if traced and self._takes_whole(traced, node, editor):
            return traced
        if likeness:
            unused[likeness] = traced
        return None

    def _takes_whole(self, traced: GraphModule, node: Node, editor: Editor) -> bool:
        given = zip(traced.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True)
        constants = {own: editor.constants[read] for own, read in given if read in editor.constants}
        for piece in traced.graph.nodes:
            # These are folded afterwards.
            if piece.op != "placeholder" and all(read in constants for read in piece.all_input_nodes):
                constants[piece] = piece.meta.get("val", torch.empty(0))
        varying = (piece for piece in pieces(traced) if piece not in constants)
        return all(self.verdict(piece, constants).accepted for piece in varying)


def plan_partitions(graph: Graph, verdicts: dict[Node, Verdict]) -> PartitionPlan:
    # A small weight is decoded where it is read, or it would cross a boundary as floats on every call.
    pairs = {node: next(iter(node.users)) for node in verdicts if is_small_weight(node)}
    verdicts = verdicts | {
        node: verdicts[reader] for node, reader in pairs.items() if not verdicts[reader].accepted
    }
    followers = {
        node for node, reader in pairs.items() if verdicts[node].accepted == verdicts[reader].accepted
    }
    accepted = {node for node, verdict in verdicts.items() if verdict.accepted}
    accepted |= {user for node in accepted for user in node.users if is_getitem(user)}
    steps: list[Step] = []
    for step in schedule(graph, accepted, followers):
        if isinstance(step, list) and not any(map(programs.tensors_of, step)):
            verdicts |= dict.fromkeys(step, Verdict(False, "sizes alone are not worth a partition"))
            steps += step
        else:
            steps.append(step)
    return PartitionPlan(verdicts, steps)


def _calls(graph: Graph) -> list[Node]:
    """The nodes that get a verdict. A getitem goes wherever the call that it reads goes."""
    return [node for node in graph.nodes if node.op == "call_function" and not is_getitem(node)]
