"""Replaces each call of `ptekit.suppress` by a loop, which needs only ExecuTorch's own kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.executorch_internals import core_decompositions
from ptekit.exir_ext.graph.decompose import inline, trace
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments
from ptekit.exir_ext.graph.programs import graphs
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.suppression import MAX_BOXES, pick_best, prepare, suppress

# ExecuTorch has no loop that ends early. So an outer loop runs this many steps at a time, or skips them.
_STEPS_AT_A_TIME = 8


def expand_suppression(program: ExportedProgram) -> None:
    """Rewrites a functional program in the ATen dialect."""
    for graph in graphs(program):
        for node in graph.find_nodes(op="call_function", target=suppress):
            if graph is not program.graph:
                raise PtekitError(
                    f"{describe(node)} is inside control flow: suppress boxes before or after it"
                )
            _require_few_enough_boxes(node)
            editor = Editor(program)
            inline(editor, node, trace(node, _loop, decompositions=core_decompositions()))
            editor.commit()


def _require_few_enough_boxes(node: Node) -> None:
    most = upper_bound(arguments(node)["scores"].meta["val"].shape[1])
    if most is None or most > MAX_BOXES:
        raise PtekitError(
            f"non-maximum suppression takes up to {MAX_BOXES:,} boxes, and {describe(node)} may get "
            f"{f'{most:,}' if most else 'any number'}. Keep the best with topk first, or state a bound, "
            "as in torch._check(boxes.shape[0] <= 1000)"
        )


def _loop(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    score_threshold: float | None = None,
    count: int | None = None,
) -> tuple[Tensor, Tensor]:
    width = max(upper_bound(scores.shape[1]) or 0, 1)
    most_steps = scores.shape[0] * width if count is None else count
    rounds = -(-most_steps // _STEPS_AT_A_TIME)
    first_scores, candidates = prepare(boxes, scores, classes, score_threshold, width)

    def step(remaining: Tensor, _: Tensor, *constants: Tensor) -> list[Tensor]:
        return list(pick_best(remaining, constants, iou_threshold))

    def run_steps(remaining: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
        return tuple(_scan(step, [remaining], _STEPS_AT_A_TIME, constants))

    def skip_steps(remaining: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        return remaining.clone(), torch.full((_STEPS_AT_A_TIME, 1), -1)

    def one_round(remaining: Tensor, is_open: Tensor, _: Tensor, *constants: Tensor) -> list[Tensor]:
        remaining, picked = torch.ops.higher_order.cond(
            is_open, run_steps, skip_steps, (remaining, *constants)
        )
        return [remaining, picked[-1] >= 0, picked]

    is_open = torch.full((1,), True)
    picked = _scan(one_round, [first_scores, is_open], rounds, candidates)[-1]
    positions = picked.squeeze(2).view(-1).narrow(0, 0, scores.numel() if count is None else count)
    return positions.clamp(min=0), positions >= 0


def _scan(body: Any, carried: list[Tensor], length: int, constants: Any) -> Any:
    """Calls `body` so many times. Returns what it carries to the end, and then its other results, stacked."""
    return torch.ops.higher_order.scan(body, carried, [torch.arange(length)], tuple(constants))
