"""Reports a library's tiled calls to `ptekit tune`, and warns where a tuning table was not followed."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from ptekit.backends.cuda.targets import Target
from ptekit.backends.cuda.tuning.examples import example_model
from ptekit.backends.cuda.tuning.selection import TileChoice
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.backends.cuda.tuning.tiles import TilingProblem, candidates
from ptekit.exir_ext.tuning import BY_RULE, Problem, Table, record_problem

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_TF32_TOLERANCE = 4e-3


def record_problems(choices: Sequence[TileChoice], target: Target, table: Table) -> list[str]:
    """Records one problem for each launch, and returns warnings of where the table was not followed."""
    tuned_tiles = dict(table.choices)
    warnings = []
    for choice in choices:
        key = choice.problem.key
        tuned = tuned_tiles.get(key)
        problem = _problem_to_tune(choice, target, tuned)
        for _ in range(choice.launches):
            record_problem(problem)
        if tuned not in (None, choice.form):
            warnings.append(f"the tuned tile {tuned} does not suit {key} on {target}, so the rules chose")
    missing = [choice.problem.key for choice in choices if choice.problem.key not in tuned_tiles]
    if missing:
        warnings.append(
            f"the tuning table lacks {len(missing)} of {len(choices)} problems, "
            f"such as {missing[0]}, so the rules chose their tiles"
        )
    return warnings


def _problem_to_tune(choice: TileChoice, target: Target, tuned: str | None) -> Problem:
    signature = Signature.parse(choice.problem.key)
    # BY_RULE already stands for the heuristic's tile, and a tuned tile that was not used does not fit.
    omitted = (choice.tile, tuned) if choice.form == BY_RULE else ()
    variants = [BY_RULE, *(name for name in candidates(choice.problem, target) if name not in omitted)]
    return Problem(
        choice.problem.key,
        variants,
        operations=_operations(choice.problem, signature),
        example=partial(example_model, signature),
        options={"tf32": signature.tf32},
        tolerance=_TF32_TOLERANCE if signature.tf32 else _TOLERANCES[signature.dtype],
        is_one_program=True,
    )


def _operations(problem: TilingProblem, signature: Signature) -> int:
    """Counts the problem's multiplications and additions."""
    matmuls = problem.batch
    if problem.is_attention:
        matmuls *= 2
    if signature.kind is ProblemKind.CONVOLUTION:
        matmuls *= math.prod(signature.numbers["weight"][2:])
    return 2 * matmuls * problem.m * problem.n * problem.k
