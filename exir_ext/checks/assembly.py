"""Writes checks into an emitted method, as instructions of ExecuTorch's runtime.

A condition ends in a view of an empty tensor, whose size is 0 if it holds and negative if not. That view and
the arithmetic before it are built into the runtime. A check of indices looks them up in a table with no
columns. So no check takes any planned memory, or copies anything.
"""

import math
import operator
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
# A view takes -1 for a size to be inferred.
_NO_SIZE = -2


def insert_checks(
    plan: schema.ExecutionPlan, checks: Sequence[Check], returned: Sequence[Source]
) -> tuple[list[PlacedCheck], dict[int, int]]:
    """Edits a method in place. Its last outputs are those in `returned`, and they cease to be outputs.

    Returns the checks with their places, and the new number of each instruction that the method had.
    """
    count = len(plan.outputs) - len(returned)
    tensors: dict[Source, int] = {Input(position): index for position, index in enumerate(plan.inputs)}
    tensors |= zip(returned, plan.outputs[count:], strict=True)
    (chain,) = plan.chains
    plan.outputs = plan.outputs[:count]
    chain.outputs = plan.outputs
    own = steps(plan)

    # An input is there from the start, and a copy of one is once the call that makes it has run.
    copies = {tensors[source] for source in returned if isinstance(source, Input)}
    start = max(
        (number + 1 for number, step in enumerate(own) if copies & {*getattr(step, "args", ())}), default=0
    )
    early = [check for check in checks if all(isinstance(source, Input) for source in check.sources)]
    late = [check for check in checks if check not in early]

    assembler = _Assembler(plan, tensors, own[:start])
    placed = assembler.add_checks(early)
    shift = len(assembler.steps) - start
    for step in own:
        if isinstance(step, schema.JumpFalseCall):
            step.destination_instruction += shift
    assembler.steps += own[start:]
    placed += assembler.add_checks(late)
    chain.instructions = [schema.Instruction(step) for step in assembler.steps]
    return placed, {number: number + (shift if number >= start else 0) for number in range(len(own))}


class _Assembler:
    def __init__(self, plan: schema.ExecutionPlan, tensors: Mapping[Source, int], steps: list[Any]) -> None:
        self.steps = steps
        self._plan = plan
        self._tensors = tensors
        # The index of each term's value, by the term's text, since 1, 1.0 and True are equal.
        self._numbers: dict[str, int] = {}
        self._empty = self._tensor([0])

    def add_checks(self, checks: Sequence[Check]) -> list[PlacedCheck]:
        placed = []
        for check in checks:
            start = len(self.steps)
            if isinstance(check, Holds):
                self._view(
                    self._empty, [apply(torch.sym_ite, check.condition, 0, _NO_SIZE)], self._tensor([0])
                )
            else:
                self._look_up(check)
            placed.append(PlacedCheck(check.requirement, start, len(self.steps), check.kernel))
        # A call that is refused must change nothing, so these come last. They count with the last check.
        for check in checks:
            if isinstance(check, Holds) and check.update:
                remembered, term = check.update
                self._primitive(operator.add, [self._number(term), self._number(0)], self._number(remembered))
                placed[-1] = replace(placed[-1], stop=len(self.steps))
        return placed

    def _look_up(self, check: Indexes) -> None:
        index = self._tensors[check.source]
        tensor = self._plan.values[index].val
        count = math.prod(tensor.sizes)
        if len(tensor.sizes) != 1:
            index = self._view(index, [-1], self._tensor([count], tensor.scalar_type))
        if isinstance(check.length, int):
            table = self._tensor([check.length, 0])
        else:
            table = self._view(self._empty, [check.length, 0], self._tensor([LONGEST_AXIS, 0]))
        result = self._tensor([count, 0])
        if check.may_be_negative:
            operands = [table, self._value(schema.OptionalTensorList([index]))]
        else:
            operands = [table, self._number(0), index]
        # A kernel's arguments end with its result twice: as `out`, and as what it returns.
        self._call(check.kernel, [*operands, result, result])

    def _view(self, tensor: int, sizes: list[Term], result: int) -> int:
        shape = self._value(schema.IntList(list(map(self._number, sizes))))
        self._call("executorch_prim::et_view.default", [tensor, shape, result])
        return result

    def _number(self, term: Term) -> int:
        """Gives the index of the value that holds a term, after the instructions that compute it."""
        if (key := repr(term)) not in self._numbers:
            self._numbers[key] = self._compute(term)
        return self._numbers[key]

    def _compute(self, term: Term) -> int:
        if isinstance(term, bool):
            return self._value(schema.Bool(term))
        if isinstance(term, float):
            return self._value(schema.Double(term))
        # An operator on numbers replaces its result, whatever the type of that was.
        result = self._value(schema.Int(term if isinstance(term, int) else 0))
        match term:
            case Size():
                self._call(
                    "aten::sym_size.int", [self._tensors[term.source], self._number(term.axis), result]
                )
            case FirstElement():
                self._call("aten::_local_scalar_dense", [self._tensors[term.source], result])
            case Primitive():
                self._primitive(term.op, list(map(self._number, term.args)), result)
        return result

    def _primitive(self, op: Any, args: list[int], result: int) -> None:
        self._call(f"executorch_prim::{PRIMITIVES[op]}.Scalar", [*args, result])

    def _call(self, full_name: str, args: list[int]) -> None:
        name, _, overload = full_name.partition(".")
        operators = self._plan.operators
        if (kernel := schema.Operator(name, overload)) not in operators:
            operators.append(kernel)
        self.steps.append(schema.KernelCall(operators.index(kernel), args))

    def _tensor(self, bounds: list[int], dtype: schema.ScalarType = schema.ScalarType.FLOAT) -> int:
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
        return self._value(tensor)

    def _value(self, value: Any) -> int:
        self._plan.values.append(schema.EValue(value))
        return len(self._plan.values) - 1
