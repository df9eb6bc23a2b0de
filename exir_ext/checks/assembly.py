"""Writes checks into an emitted method, as instructions of ExecuTorch's runtime.

A check of a condition ends in a view of an empty tensor, whose size is 0 if the condition holds and negative
if not. That view and the arithmetic before it are built into the runtime. A check of indices looks them up in
a table with no columns. So no check takes any planned memory, or copies anything.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from executorch.exir import schema

from ptekit.exir_ext.checks.kinds import Check, Holds, Indexes
from ptekit.exir_ext.checks.terms import FirstElement, Input, Primitive, Size, Source, Term, apply
from ptekit.exir_ext.pte.checks import PlacedCheck
from ptekit.exir_ext.pte.files import steps
from ptekit.exir_ext.safeguards.size_arithmetic import PRIMITIVES

# The sizes of a tensor in a program have 32 bits.
LONGEST_AXIS = 2**31 - 1
# A size that makes a view fail. It is not -1, which asks the view to infer the size.
_INVALID_SIZE = -2


def insert_checks(
    plan: schema.ExecutionPlan, checks: Sequence[Check], returned: Sequence[Source]
) -> tuple[list[PlacedCheck], dict[int, int]]:
    """Adds checks to a method in place. `returned` describes its last outputs, which cease to be outputs.

    Returns the checks with their positions, and the new position of each of the method's own instructions.
    """
    output_count = len(plan.outputs) - len(returned)
    tensors: dict[Source, int] = {Input(position): index for position, index in enumerate(plan.inputs)}
    tensors |= zip(returned, plan.outputs[output_count:], strict=True)
    (chain,) = plan.chains
    plan.outputs = plan.outputs[:output_count]
    chain.outputs = plan.outputs
    original = steps(plan)

    # An input can be read from the start, but a copy of an input only after the call that makes the copy.
    copies = {tensors[source] for source in returned if isinstance(source, Input)}
    start = 0
    for position, step in enumerate(original):
        if not copies.isdisjoint(getattr(step, "args", ())):
            start = position + 1
    checks_before: dict[int, list[Check]] = defaultdict(list)
    for check in checks:
        if all(isinstance(source, Input) for source in check.sources):
            checks_before[start].append(check)
        elif isinstance(check, Holds) and not check.update:
            # A delegate must not get a data-dependent size before that has been checked.
            ready = (_ready_at(original, tensors[source]) for source in check.sources)
            checks_before[_outside_control_flow(original, max(start, *ready))].append(check)
        else:
            checks_before[len(original)].append(check)

    assembler = _Assembler(plan, tensors)
    placed = []
    # The new position of each instruction, and that of the checks before it, which a jump must not skip.
    moved = {}
    destinations = {}
    for position, step in enumerate([*original, None]):
        destinations[position] = len(assembler.steps)
        placed += assembler.add_checks(checks_before[position])
        if step is not None:
            moved[position] = len(assembler.steps)
            assembler.steps.append(step)
    for step in original:
        if isinstance(step, schema.JumpFalseCall):
            step.destination_instruction = destinations[step.destination_instruction]
    chain.instructions = [schema.Instruction(step) for step in assembler.steps]
    return placed, moved


def _ready_at(original: Sequence[Any], tensor: int) -> int:
    """Returns the position after the first instruction that writes or reads a tensor, or else the end."""
    for position, step in enumerate(original):
        if tensor in getattr(step, "args", ()):
            return position + 1
    return len(original)


def _outside_control_flow(original: Sequence[Any], position: int) -> int:
    """Returns the first position from this one on that is in no branch and in no loop."""
    spans = [
        (min(origin, step.destination_instruction), max(origin + 1, step.destination_instruction))
        for origin, step in enumerate(original)
        if isinstance(step, schema.JumpFalseCall)
    ]
    for first, end in sorted(spans):
        if first < position < end:
            position = end
    return position


class _Assembler:
    """Appends instructions to `steps`, and the values and operators that they use to the method.

    A tensor or a number is given by its index among the method's values.
    """

    def __init__(self, plan: schema.ExecutionPlan, tensors: Mapping[Source, int]) -> None:
        self.steps: list[Any] = []
        self._plan = plan
        self._tensors = tensors
        # The index of each term's value. The key is the term's text, since 1, 1.0 and True compare as equal.
        self._term_indices: dict[str, int] = {}
        self._empty = self._add_tensor([0])

    def add_checks(self, checks: Sequence[Check]) -> list[PlacedCheck]:
        placed = []
        for check in checks:
            start = len(self.steps)
            if isinstance(check, Holds):
                size = apply(torch.sym_ite, check.condition, 0, _INVALID_SIZE)
                self._view(self._empty, [size], self._add_tensor([0]))
            else:
                self._check_indices(check)
            placed.append(PlacedCheck(check.requirement, start, len(self.steps), check.kernel))
        # A refused call must change nothing, so the updates come last. They count as part of the last check.
        for check in checks:
            if isinstance(check, Holds) and check.update:
                remembered, term = check.update
                # The runtime has no assignment, so this computes `remembered = term + 0`.
                self._primitive(operator.add, [self._term(term), self._term(0)], self._term(remembered))
                placed[-1] = replace(placed[-1], stop=len(self.steps))
        return placed

    def _check_indices(self, check: Indexes) -> None:
        index = self._tensors[check.source]
        tensor = self._plan.values[index].val
        count = math.prod(tensor.sizes)
        if len(tensor.sizes) != 1:
            index = self._view(index, [-1], self._add_tensor([count], tensor.scalar_type))
        if isinstance(check.length, int):
            table = self._add_tensor([check.length, 0])
        else:
            table = self._view(self._empty, [check.length, 0], self._add_tensor([LONGEST_AXIS, 0]))
        result = self._add_tensor([count, 0])
        if check.may_be_negative:
            operands = [table, self._add_value(schema.OptionalTensorList([index]))]
        else:
            operands = [table, self._term(0), index]
        # A kernel's arguments end with its result twice: as `out`, and as what it returns.
        self._call(check.kernel, [*operands, result, result])

    def _view(self, tensor: int, sizes: list[Term], result: int) -> int:
        shape = self._add_value(schema.IntList(list(map(self._term, sizes))))
        self._call("executorch_prim::et_view.default", [tensor, shape, result])
        return result

    def _term(self, term: Term) -> int:
        """Returns the index of the value that holds a term, after adding the calls that compute it."""
        key = repr(term)
        if key not in self._term_indices:
            self._term_indices[key] = self._compute(term)
        return self._term_indices[key]

    def _compute(self, term: Term) -> int:
        if isinstance(term, bool):
            return self._add_value(schema.Bool(term))
        if isinstance(term, float):
            return self._add_value(schema.Double(term))
        # A scalar operator overwrites its result, whatever type that had, so an integer serves for all.
        result = self._add_value(schema.Int(term if isinstance(term, int) else 0))
        match term:
            case Size():
                axis = self._term(term.axis)
                self._call("aten::sym_size.int", [self._tensors[term.source], axis, result])
            case FirstElement():
                self._call("aten::_local_scalar_dense", [self._tensors[term.source], result])
            case Primitive():
                self._primitive(term.op, list(map(self._term, term.args)), result)
        return result

    def _primitive(self, op: Any, args: list[int], result: int) -> None:
        self._call(f"executorch_prim::{PRIMITIVES[op]}.Scalar", [*args, result])

    def _call(self, full_name: str, args: list[int]) -> None:
        name, _, overload = full_name.partition(".")
        operators = self._plan.operators
        kernel = schema.Operator(name, overload)
        if kernel not in operators:
            operators.append(kernel)
        self.steps.append(schema.KernelCall(operators.index(kernel), args))

    def _add_tensor(self, bounds: list[int], dtype: schema.ScalarType = schema.ScalarType.FLOAT) -> int:
        """Adds a tensor that has no memory of its own."""
        tensor = schema.Tensor(
            scalar_type=dtype,
            storage_offset=0,
            sizes=bounds,
            dim_order=list(range(len(bounds))),
            requires_grad=False,
            layout=0,
            data_buffer_idx=0,
            allocation_info=None,
            shape_dynamism=schema.TensorShapeDynamism.DYNAMIC_BOUND,
        )
        return self._add_value(tensor)

    def _add_value(self, value: Any) -> int:
        self._plan.values.append(schema.EValue(value))
        return len(self._plan.values) - 1
