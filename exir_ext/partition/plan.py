"""Gives every call of a program a verdict, and plans the partitions that follow from the verdicts."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch._ops import HigherOrderOperator
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from ptekit.exir_ext.backend import Backend
from ptekit.exir_ext.checks.anchors import anchor
from ptekit.exir_ext.checks.int32 import needs_64_bits
from ptekit.exir_ext.device import Device, Transfer, target_device
from ptekit.exir_ext.encodings.call_grids import record_grids
from ptekit.exir_ext.encodings.operators import is_quantized_weight
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.forms import FORMS
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.branches import cond, regions
from ptekit.exir_ext.graph.call_keys import call_key
from ptekit.exir_ext.graph.data_sizes import data_symbols
from ptekit.exir_ext.graph.decompose import decomposition_of, inline
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.fallbacks import calls_in, fallback_decomposition
from ptekit.exir_ext.graph.operators import aten_op, first_input, is_getitem
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.partition.cost import not_worth_crossing
from ptekit.exir_ext.partition.empty_tensors import reason_to_refuse, split_by_emptiness
from ptekit.exir_ext.partition.grouping import Step, schedule, split_by_branch
from ptekit.exir_ext.partition.lists import blocked_by_lists, pin_listed
from ptekit.exir_ext.partition.sizes import recompute_sizes, sizes_at_boundaries, sizes_to_compute_first
from ptekit.exir_ext.partition.state import divide_state
from ptekit.exir_ext.safeguards.cpu_calls import reason_kept_on_cpu
from ptekit.exir_ext.suppression import suppress
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.exir_ext.verdict import CachingVerdict, Verdict, VerdictFunction

_SIZE_CROSSES = Verdict(
    False, "it would take a size across the boundary of a delegate that passes only tensors"
)

# These operators never go to a backend, for these reasons.
_CPU_OPERATORS = {
    anchor: "it is a check",
    cond: "the CPU runs one branch of torch.cond, with its partitions, and copies the results",
    suppress: "non-maximum suppression is a loop on the CPU, with a step for each box that it keeps",
}


@dataclass(frozen=True)
class PartitionPlan:
    """The verdicts on a program's calls, and the order in which its partitions and other nodes run."""

    verdicts: dict[Node, Verdict]
    steps: list[Step]
    # The mutated buffers that go into a partition, each with its next value.
    state: dict[Node, Node] = field(default_factory=dict)
    # The weights that go into a partition: the buffers of `state`, and constants.
    held: frozenset[Node] = frozenset()
    # The transfers of the other mutated buffers, where the outer program does not show them.
    transfers: tuple[Transfer, ...] = ()

    @property
    def partitions(self) -> list[list[Node]]:
        return [step for step in self.steps if isinstance(step, list)]

    def boundary(self, partition: list[Node]) -> tuple[list[Node], list[Node]]:
        """Returns the nodes that enter a partition on each call, and the nodes that leave it."""
        members = set(partition)
        operands = dict.fromkeys(
            operand for node in partition for operand in node.all_input_nodes if operand not in members
        )
        updates = Counter(self.state.values())

        def leaves(node: Node) -> bool:
            outside_users = [user for user in node.users if user not in members]
            # The next value of held state leaves only if the method also returns it as a result.
            if node in updates and [user.op for user in outside_users] == ["output"]:
                return programs.outputs(node.graph).count(node) > updates[node]
            return bool(outside_users)

        return [operand for operand in operands if operand not in self.held], list(filter(leaves, partition))


@dataclass(frozen=True)
class ConfiguredBackend:
    """A backend with its options. Create one for each export, since it may cache its verdicts."""

    backend: Backend
    options: Options
    # Whether the flow keeps a size that is out of bounds, or 0, from reaching a delegate.
    guards_sizes: bool = False

    @property
    def device(self) -> Device:
        return target_device(self.options.to_compile_specs())

    @property
    def narrows_int64(self) -> bool:
        return self.backend.narrows_int64(self.options)

    def may_take(self, node: Node) -> bool:
        """Says whether a call, or a part of its decomposition, could be delegated. This is no verdict yet."""
        return not (blocked_by_lists(node, self.options) or reason_kept_on_cpu(node))

    @cached_property
    def _backend_verdict(self) -> VerdictFunction:
        verdict = self.backend.verdict
        return verdict.start() if isinstance(verdict, CachingVerdict) else verdict

    @cached_property
    def _unused_fallbacks(self) -> dict[object, GraphModule | None]:
        """Caches the rejected fallbacks by call signature. Tracing one takes far longer than its verdicts."""
        return {}

    def constants_held(self, program: ExportedProgram) -> dict[Node, torch.Tensor]:
        """Returns the constants that go into a partition with their users."""
        return programs.constants(program) if self.backend.holds_constants else {}

    def verdict(self, node: Node, constants: Mapping[Node, torch.Tensor]) -> Verdict:
        if reason := blocked_by_lists(node, self.options) or reason_kept_on_cpu(node):
            return Verdict(False, reason)
        if self.narrows_int64 and (reason := needs_64_bits(node)):
            return Verdict(False, reason)
        if reason := _CPU_OPERATORS.get(aten_op(node)) or self._reason_in_data_sizes(node):
            return Verdict(False, reason)
        if isinstance(aten_op(node), HigherOrderOperator):
            reason = "control flow stays on the CPU, with all that is inside it"
            if not self.device.is_host:
                reason += ": ExecuTorch plans branches in CPU memory, so none holds a device delegate"
            elif self.guards_sizes and aten_op(node) is torch.ops.higher_order.cond:
                reason += ": a branch has an assertion, a loop or a size that depends on data"
            return Verdict(False, reason)
        try:
            return self._backend_verdict(node, constants, self.options)
        except PtekitError:
            raise
        except Exception as error:
            raise PtekitError(
                f"backend {self.backend.name} gave no verdict on {describe(node)}: {first_line(error)}"
            ) from error

    def _reason_in_data_sizes(self, node: Node) -> str | None:
        calls = [node, *node.all_input_nodes]
        if not self.backend.passes_sizes:
            # Such a backend may still read a number from a tensor, and use it within the same partition.
            calls = [call for call in calls if programs.tensors_of(call)]
        if not data_symbols(*calls):
            return None
        if self.guards_sizes and self.backend.passes_sizes:
            return reason_to_refuse(node)
        return "a size depends on the values in a tensor"

    def verdicts(self, program: ExportedProgram) -> dict[Node, Verdict]:
        """Returns the verdict on each call of a program as it stands."""
        if wrapped := self.backend.wraps:
            verdicts = wrapped.verdicts(program)
            reasons = {
                node: blocked_by_lists(node, self.options) or reason_kept_on_cpu(node) for node in verdicts
            }
            return verdicts | {node: Verdict(False, reason) for node, reason in reasons.items() if reason}
        constants = programs.constants(program)
        return {node: self.verdict(node, constants) for node in _calls(program.graph)}

    def verdicts_after_decomposing(self, program: ExportedProgram) -> dict[Node, Verdict]:
        """Returns the verdicts after decomposing each refused call in place, recursively."""
        verdicts, has_decomposed = self._decompose_refused(program)
        if has_decomposed:
            # Decompositions may hold arithmetic on constants to fold, such as the indices of a reflection.
            pin_listed(program.graph, self.options)
            apply_transforms(program, self.backend.transforms)
            verdicts, _ = self._decompose_refused(program)
        return verdicts

    def plan(
        self, program: ExportedProgram, verdicts: dict[Node, Verdict], *, may_edit: bool
    ) -> PartitionPlan:
        """Groups the accepted calls into partitions, and refuses those that the boundaries rule out.

        `may_edit` is False in the standard flow, where a partitioner must not change the graph.
        """
        if self.backend.int8_costs.is_integer_only:
            record_grids(program.graph)
        if self.backend.passes_sizes:
            verdicts = verdicts | sizes_to_compute_first(verdicts)
        plan = plan_partitions(program.graph, verdicts)
        if not self.backend.passes_sizes:
            if may_edit:
                plan = PartitionPlan(plan.verdicts, recompute_sizes(program.graph, plan.steps, plan.verdicts))
            while crossing := sizes_at_boundaries(plan.partitions):
                plan = plan_partitions(program.graph, plan.verdicts | dict.fromkeys(crossing, _SIZE_CROSSES))
        while refused := self._refuse_at_boundaries(program, plan) or self._refuse_in_partitions(
            program, plan
        ):
            plan = plan_partitions(program.graph, plan.verdicts | refused)
        if may_edit and self.backend.crossing_cost and not self.options.keep_small_partitions:
            plan = self._without_small_partitions(program, plan, self.backend.crossing_cost)
        state, transfers = divide_state(
            program, plan.partitions, self.backend, self.options, is_standard_flow=not may_edit
        )
        held = frozenset({*state, *self.constants_held(program)})
        return PartitionPlan(plan.verdicts, plan.steps, state, held, transfers if self.device.is_host else ())

    def _without_small_partitions(
        self, program: ExportedProgram, plan: PartitionPlan, crossing_cost: Callable[[int], int]
    ) -> PartitionPlan:
        weights = frozenset({*self.constants_held(program), *programs.mutated_weights(program)})
        holding_all_weights = replace(plan, held=weights)
        crossings = [(nodes, holding_all_weights.boundary(nodes)) for nodes in plan.partitions]
        refused = not_worth_crossing(crossings, crossing_cost)
        if not refused:
            return plan
        verdicts = {node: refused.get(node, verdict) for node, verdict in plan.verdicts.items()}
        return plan_partitions(program.graph, verdicts)

    def _refuse_at_boundaries(self, program: ExportedProgram, plan: PartitionPlan) -> dict[Node, Verdict]:
        """Refuses the calls that would take a tensor across a boundary which it cannot cross."""
        reason_for = self.backend.reason_not_to_cross
        if not reason_for:
            return {}
        held = self.constants_held(program)
        refused: dict[Node, Verdict] = {}
        for partition in plan.partitions:
            entering, leaving = plan.boundary(partition)
            for node in (*entering, *leaving):
                if node in held:
                    continue
                reasons = (reason_for(tensor, self.options) for tensor in programs.tensors_of(node))
                if reason := next(filter(None, reasons), None):
                    producer = first_input(node) if is_getitem(node) else node
                    calls = [producer] if node in leaving else set(node.users).intersection(partition)
                    refused |= dict.fromkeys(calls, Verdict(False, reason))
        return refused

    def _refuse_in_partitions(self, program: ExportedProgram, plan: PartitionPlan) -> dict[Node, Verdict]:
        """Refuses the calls for which the backend could not build a partition as a whole."""
        if not self.backend.refuse_in_partition:
            return {}
        constants = programs.constants(program)
        refused: dict[Node, Verdict] = {}
        for partition in plan.partitions:
            reasons = self.backend.refuse_in_partition(partition, constants, self.options)
            # Only a member's refusal changes the partition, and so brings the planning to an end.
            refused |= {node: Verdict(False, reasons[node]) for node in partition if node in reasons}
        return refused

    def _decompose_refused(self, program: ExportedProgram) -> tuple[dict[Node, Verdict], bool]:
        """Decomposes the refused calls, and returns the verdicts and whether the graph changed."""
        editor = Editor(program)
        verdicts = {}
        pending = _calls(program.graph)[::-1]
        changed = False
        while pending:
            node = pending.pop()
            if is_erased(node) or is_getitem(node):
                continue
            verdicts[node] = self.verdict(node, editor.constants)
            if not verdicts[node].accepted and (traced := self._decomposition(node, editor)):
                pending += reversed(inline(editor, node, traced))
                changed = True
        if changed:
            editor.commit()
        return {node: verdicts[node] for node in _calls(program.graph)}, changed

    def _decomposition(self, node: Node, editor: Editor) -> GraphModule | None:
        # ptekit has a decomposition of its own only where the usual one, if any, serves a GPU badly.
        if aten_op(node) in FORMS:
            return self._fallback(node, editor) or decomposition_of(node)
        return decomposition_of(node) or self._fallback(node, editor)

    def _fallback(self, node: Node, editor: Editor) -> GraphModule | None:
        """Returns a call's fallback decomposition, if the backend accepts all of it.

        With some of it on the CPU, it would be slower than the call itself.
        """
        if not (self.backend.takes_other_forms and self.may_take(node)) or needs_64_bits(node):
            return None
        unused = self._unused_fallbacks
        signature = call_key(node, editor.constants)
        traced = unused.pop(signature) if signature in unused else fallback_decomposition(node)
        if traced and self._accepts_all_of(traced, node, editor):
            return traced
        if signature:
            unused[signature] = traced
        return None

    def _accepts_all_of(self, traced: GraphModule, node: Node, editor: Editor) -> bool:
        given = zip(traced.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True)
        constants = {
            placeholder: editor.constants[operand]
            for placeholder, operand in given
            if operand in editor.constants
        }
        for part in traced.graph.nodes:
            # Calls on constants alone are folded afterwards.
            if part.op != "placeholder" and all(operand in constants for operand in part.all_input_nodes):
                constants[part] = part.meta.get("val", torch.empty(0))
        varying = (part for part in calls_in(traced) if part not in constants)
        return all(self.verdict(part, constants).accepted for part in varying)


def plan_partitions(graph: Graph, verdicts: dict[Node, Verdict]) -> PartitionPlan:
    """Groups the accepted nodes into partitions, without regard to what a backend can pass."""
    # A quantized weight is dequantized where it is used, or it would cross a boundary as floats on every
    # call.
    user_of_weight = {node: next(iter(node.users)) for node in verdicts if is_quantized_weight(node)}
    verdicts = verdicts | {
        node: verdicts[user] for node, user in user_of_weight.items() if not verdicts[user].accepted
    }
    followers = {
        node for node, user in user_of_weight.items() if verdicts[node].accepted == verdicts[user].accepted
    }
    accepted = {node for node, verdict in verdicts.items() if verdict.accepted}
    accepted |= {user for node in accepted for user in node.users if is_getitem(user)}
    steps: list[Step] = []
    for step in split_by_branch(schedule(graph, accepted, followers), regions(graph), followers):
        if isinstance(step, list) and not any(map(programs.tensors_of, step)):
            verdicts |= dict.fromkeys(step, Verdict(False, "sizes alone are not worth a partition"))
            steps += step
        elif isinstance(step, list):
            steps += split_by_emptiness(step, followers)
        else:
            steps.append(step)
    return PartitionPlan(verdicts, steps)


def _calls(graph: Graph) -> list[Node]:
    """Returns the nodes that get a verdict. A getitem goes wherever its producer goes."""
    return [node for node in graph.nodes if node.op == "call_function" and not is_getitem(node)]
