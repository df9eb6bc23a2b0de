"""Checks a decoder's position: its tokens must fit in the KV cache, and follow from those before."""

import operator
from collections.abc import Container
from typing import Any, NamedTuple

from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.checks.checklist import (
    Checklist,
    has_one_element,
    input_position,
    origin_of_elements,
    origin_of_first_element,
)
from ptekit.exir_ext.checks.extents import formula_of
from ptekit.exir_ext.checks.kinds import Holds
from ptekit.exir_ext.checks.terms import Remembered, Term, apply, between
from ptekit.exir_ext.decoder_operators import attend, rows_at, write_rows
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten_op
from ptekit.exir_ext.graph.state import STATE_NAME, updates
from ptekit.exir_ext.intervals.interval import Interval

# The attribute of an ExportedProgram that `declare_decoder` sets. Copies and retraces keep it.
_DECODER_INPUTS = "ptekit_decoder_inputs"


class TokenCount(NamedTuple):
    """A buffer that a call sets to the position after its tokens if, and only if, the call came in order."""

    buffer: str
    # The most tokens that it may count.
    context: int


def declare_decoder(
    program: ExportedProgram,
    *,
    tokens: int,
    position: int,
    can_rewind: bool,
    counter: TokenCount | None = None,
) -> None:
    """Records which inputs are a decoder's tokens and position, for state that plain operators write."""
    setattr(program, _DECODER_INPUTS, (tokens, position, can_rewind, counter))


def check_positions(editor: Editor, checklist: Checklist, shared_state: Container[str]) -> None:
    """Checks the position of each call that reads or writes rows of a KV cache or of a table.

    `shared_state` names the caches that other methods fill too, in which this method cannot detect a gap.
    """
    if declared := getattr(editor.program, _DECODER_INPUTS, None):
        _check_declared(editor, checklist, *declared)
    initial = programs.weights(editor.program)
    for node in list(editor.graph.nodes):
        if aten_op(node) not in (write_rows, attend, rows_at):
            continue
        args = arguments(node)
        count, length = _count_and_length(node)
        if not (checklist.knows(formula_of(count)) and isinstance(length, int)):
            continue
        name = origin_of_first_element(args["position"]).name
        position = checklist.first_element(editor, args["position"])
        rows = checklist.term(formula_of(count))
        checklist.add(_within_context(name, position, rows, length))
        origin = origin_of_elements(args["position"])
        input_index = input_position(editor, origin)
        if input_index is not None and has_one_element(origin):
            checklist.input_intervals[input_index] = Interval(0, length - 1)
        cache: Any = args.get("cache")
        starts_empty = cache in initial and not initial[cache].any()
        if starts_empty and not declared and cache.meta.get(STATE_NAME) not in shared_state:
            checklist.add(_no_gap(name, position, rows))


def _check_declared(
    editor: Editor,
    checklist: Checklist,
    tokens: int,
    position: int,
    can_rewind: bool,
    counter: TokenCount | None,
) -> None:
    """Checks the order of calls. Without a counter, the checks of the cache's writes cover the context."""
    inputs = programs.user_inputs(editor.program)
    name = inputs[position].name
    start = checklist.first_element(editor, inputs[position])
    rows = checklist.term(formula_of(inputs[tokens].meta["val"].shape[1]))
    in_order = (_no_gap if can_rewind else _no_gap_or_rewind)(name, start, rows)
    if counter is None:
        checklist.add(in_order)
        return
    # What a method remembers on the host is its own, so methods that share state count on the device.
    (count,) = (
        value
        for state, value in updates(editor.program).items()
        if editor.input_specs[state].target == counter.buffer
    )
    is_counted = apply(operator.eq, checklist.first_element(editor, count), apply(operator.add, start, rows))
    checklist.add(_within_context(name, start, rows, counter.context))
    checklist.add(Holds(is_counted, in_order.requirement))


def _within_context(name: str, position: Term, rows: Term, length: int) -> Holds:
    fits = between(0, position, apply(operator.sub, length, rows))
    return Holds(fits, f"the tokens at {name} are within the context of {length}")


def _no_gap(name: str, position: Term, rows: Term) -> Holds:
    """Returns the check that a call starts no later than where the previous call's tokens ended.

    A call invalidates the rows after its own, so the next call may start anywhere up to their end.
    """
    filled = Remembered(repr((position, rows)))
    return Holds(
        apply(operator.le, position, filled),
        f"{name} leaves no gap after the tokens of the call before",
        update=(filled, apply(operator.add, position, rows)),
    )


def _no_gap_or_rewind(name: str, position: Term, rows: Term) -> Holds:
    """Returns the check for recurrent state, which has mixed all tokens so far and cannot forget the last."""
    filled = Remembered(repr((position, rows)))
    return Holds(
        apply(operator.or_, apply(operator.eq, position, 0), apply(operator.eq, position, filled)),
        f"{name} is 0, or just after the tokens of the call before",
        update=(filled, apply(operator.add, position, rows)),
    )


def _count_and_length(node: Node) -> tuple[Any, Any]:
    """Returns the number of rows that a call touches, and the number of rows in its table or KV cache."""
    args = arguments(node)
    if aten_op(node) is write_rows:
        return args["rows"].meta["val"].shape[1], args["cache"].meta["val"].shape[1]
    count = args["count"].meta["val"] if isinstance(args["count"], Node) else args["count"]
    if aten_op(node) is attend:
        return count, args["keys"].meta["val"].shape[1]
    return count, args["table"].meta["val"].shape[0]
