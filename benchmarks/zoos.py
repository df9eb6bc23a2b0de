"""Lowers whole model zoos, runs each program, and lists what stays on the CPU by the models it blocks."""

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

import ptekit
from ptekit.exir_ext.errors import first_line
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime
from ptekit.tests.support.zoos import ZOOS, built

FULLY_DELEGATED = "fully delegated, in one partition"
WRONG = "wrong"
ABORTS = "aborts"
FAULTS = (WRONG, ABORTS)
_TOLERANCE = 1e-3


class _TopkInterpreter(torch.fx.Interpreter):
    """Runs a graph, and records the indices that each `topk` chooses.

    Given `choices`, each `topk` returns the next of them instead, after checking that its scores are as good.
    """

    def __init__(self, module: torch.nn.Module, choices: Sequence[torch.Tensor] = ()) -> None:
        super().__init__(module)
        self._imposed = list(choices)
        self.recorded: list[torch.Tensor] = []

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_function(target, args, kwargs)
        if target is not torch.ops.aten.topk.default:
            return result
        best_scores, best_indices = result
        self.recorded.append(best_indices)
        if not self._imposed:
            return result
        indices = self._imposed.pop(0)
        axis = args[2] if len(args) > 2 else -1
        assert indices.sort(axis)[0].diff(dim=axis).all(), "topk repeats an index"
        scores = args[0].gather(axis, indices)
        assert_close(scores, best_scores)
        return scores, indices


@torch.no_grad()
def _check(program: ExportedProgram, buffer: bytes, x: torch.Tensor, expected: torch.Tensor) -> None:
    """Asserts that the file's output matches eager's.

    An untrained detector has proposals with equal scores, which `topk` may rank in any order. For a model
    with `topk`, eager therefore follows the choices that the runtime made.
    """
    if not program.graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default):
        assert_close(real_runtime(buffer, [(x,)]), expected, tolerance=_TOLERANCE)
        return

    def with_choices(m: Any, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        interpreter = _TopkInterpreter(m.net)
        return interpreter.run(x), *interpreter.recorded

    module = program.module(check_guards=False)
    net = torch.fx.GraphModule(module, module.graph)
    ((output, *choices),) = real_runtime(ptekit.lower(Function(with_choices, net=net), (x,)).buffer, [(x,)])
    assert_close(output, _TopkInterpreter(net, choices).run(x), tolerance=_TOLERANCE)
    assert_close(real_runtime(buffer, [(x,)]), output, tolerance=_TOLERANCE)


def outcome_of(
    program: ExportedProgram, x: torch.Tensor, expected: torch.Tensor, *, should_run: bool
) -> tuple[str, list[str]]:
    """Returns a model's outcome, and the operators or the error that caused it."""
    try:
        lowered = ptekit.lower(program)
    except ptekit.PtekitError as error:
        # An error that blames operators lists them on indented lines.
        operators = sorted(set(re.findall(r"^  (\S+)", str(error), re.MULTILINE)))
        return "does not export", operators or [str(error)[:200]]
    try:
        if should_run:
            _check(program, lowered.buffer, x, expected)
    except AssertionError as error:
        return WRONG, [" ".join(str(error).split())[:200]]
    except ptekit.PtekitError as error:
        return ABORTS, [" ".join(str(error).split())[:400]]
    on_cpu = sorted({f"{item.operator}: {item.reason}" for item in lowered.report.cpu_operators})
    if on_cpu or len(lowered.report.partitions) != 1:
        return "partly on the CPU", on_cpu
    return FULLY_DELEGATED, []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoos", nargs="*", default=list(ZOOS), help=", ".join(ZOOS))
    parser.add_argument(
        "--half", type=int, choices=(0, 1), help="only the models at even or at odd positions in each zoo"
    )
    parser.add_argument("--only", default=".*", metavar="REGEX", help="the models to try")
    parser.add_argument("--no-run", action="store_true", help="lower, and run nothing")
    settings = parser.parse_args()
    if not (HAS_VULKAN_RUNTIME or settings.no_run):
        sys.exit("PTEKIT_VULKAN_RUNTIME is not set")
    warnings.simplefilter("ignore")
    counts: Counter[tuple[str, str]] = Counter()
    blocked = defaultdict(list)
    for zoo in settings.zoos:
        names = ZOOS[zoo].names()
        if settings.half is not None:
            names = names[settings.half :: 2]
        for name in names:
            if not re.fullmatch(settings.only, name):
                continue
            try:
                program, x, expected = built(zoo, name)
            except Exception as error:
                outcome = "left out: PyTorch cannot build, run or export it"
                causes = [first_line(error)[:100]]
            else:
                outcome, causes = outcome_of(program, x, expected, should_run=not settings.no_run)
                for cause in causes:
                    blocked[cause].append(name)
            counts[zoo, outcome] += 1
            print(f"{zoo} {name} | {outcome} | {'; '.join(causes)}", flush=True)
    for cause, models in sorted(blocked.items(), key=lambda item: -len(item[1])):
        print(f"{len(models)} x {cause} ({', '.join(models[:6])})")
    for (zoo, outcome), count in sorted(counts.items()):
        print(f"| {zoo} | {outcome} | {count} |")
    if any(outcome in FAULTS for _, outcome in counts):
        sys.exit(1)


if __name__ == "__main__":
    main()
