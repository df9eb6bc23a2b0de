"""Lowers whole model zoos, runs each program, and lists what stays on the CPU by the models it blocks."""

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch

import ptekit
from ptekit.exir_ext.errors import first_line
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime
from ptekit.tests.support.zoos import ZOOS, built

WHOLE, FAULTS = "wholly on the GPU, in one partition", ("wrong", "aborts")
_TOLERANCE = 1e-3


class _Ranking(torch.fx.Interpreter):
    """Notes what each `topk` chooses. Given choices, it follows them, if their scores are as good."""

    def __init__(self, module: Any, choices: Sequence[Any] = ()) -> None:
        super().__init__(module)
        self.given, self.made = list(choices), list[torch.Tensor]()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_function(target, args, kwargs)
        if target is not torch.ops.aten.topk.default:
            return result
        self.made.append(result[1])
        if not self.given:
            return result
        indices, axis = self.given.pop(0), args[2] if len(args) > 2 else -1
        assert indices.sort(axis)[0].diff(dim=axis).all(), "topk repeats an index"
        assert_close([[scores := args[0].gather(axis, indices)]], result[0])
        return scores, indices


@torch.no_grad()
def _check(program: Any, lowered: Any, x: Any, expected: Any) -> None:
    """An untrained detector ranks proposals with equal scores, in any order. Eager then takes the file's."""
    if not program.graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default):
        assert_close(real_runtime(lowered.buffer, [(x,)]), expected, tolerance=_TOLERANCE)
        return

    def with_choices(m: Any, x: Any) -> Any:
        ranking = _Ranking(m.net)
        return ranking.run(x), *ranking.made

    module = program.module(check_guards=False)
    model = Function(with_choices, net=torch.fx.GraphModule(module, module.graph))
    ((output, *choices),) = real_runtime(ptekit.lower(model, (x,)).buffer, [(x,)])
    assert_close([[output]], _Ranking(model.net, choices).run(x), tolerance=_TOLERANCE)
    assert_close(real_runtime(lowered.buffer, [(x,)]), output, tolerance=_TOLERANCE)


def outcome_of(program: Any, x: Any, expected: Any, runs: bool) -> tuple[str, list[str]]:
    """With what is to blame."""
    try:
        lowered = ptekit.lower(program)
    except ptekit.PtekitError as error:
        return "does not export", sorted(set(re.findall(r"^  (\S+)", str(error), re.MULTILINE))) or [
            str(error)[:200]
        ]
    try:
        if runs:
            _check(program, lowered, x, expected)
    except AssertionError as error:
        return "wrong", [" ".join(str(error).split())[:200]]
    except ptekit.PtekitError as error:
        return "aborts", [" ".join(str(error).split())[:400]]
    left = sorted({f"{each.operator}: {each.reason}" for each in lowered.report.cpu_operators})
    return "partly on the CPU" if left or len(lowered.report.partitions) != 1 else WHOLE, left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoos", nargs="*", default=list(ZOOS), help=", ".join(ZOOS))
    parser.add_argument(
        "--half", type=int, choices=(0, 1), help="only the even or the odd places of each list"
    )
    parser.add_argument("--only", default=".*", metavar="REGEX", help="the models to try")
    parser.add_argument("--no-run", action="store_true", help="lower, and run nothing")
    settings = parser.parse_args()
    if not (HAS_VULKAN_RUNTIME or settings.no_run):
        sys.exit("PTEKIT_VULKAN_RUNTIME is not set")
    warnings.simplefilter("ignore")
    counts, blocked = Counter[tuple[str, str]](), defaultdict(list)
    for zoo in settings.zoos:
        names = ZOOS[zoo][0]()
        for name in names if settings.half is None else names[settings.half :: 2]:
            if not re.fullmatch(settings.only, name):
                continue
            try:
                program, x, expected = built(zoo, name)
            except Exception as error:
                outcome, causes = (
                    "left out: PyTorch cannot build, run or export it",
                    [first_line(error)[:100]],
                )
            else:
                outcome, causes = outcome_of(program, x, expected, runs=not settings.no_run)
                for cause in causes:
                    blocked[cause].append(name)
            counts[zoo, outcome] += 1
            print(f"{zoo} {name} | {outcome} | {'; '.join(causes)}", flush=True)
    for cause, models in sorted(blocked.items(), key=lambda item: -len(item[1])):
        print(f"{len(models)} x {cause} ({', '.join(models[:6])})")
    for (zoo, outcome), count in sorted(counts.items()):
        print(f"| {zoo} | {outcome} | {count} |")
    sys.exit(any(outcome in FAULTS for _, outcome in counts))


if __name__ == "__main__":
    main()
