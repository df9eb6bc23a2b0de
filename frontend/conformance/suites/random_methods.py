"""Seeded random methods whose difficulty lies outside their operators: state, aliases and dynamic sizes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ptekit.frontend.conformance.cases import Case
from ptekit.frontend.conformance.generated_code import execute
from ptekit.frontend.conformance.suites.method_extras import MAX_WIDTH, Extras, add_attributes
from ptekit.frontend.eager.running import Inputs

# In these templates, {f} is a float tensor, {i} is an integer tensor, and {x} is either kind.
# Every tensor is 3x4, apart from `rows`, which is n x 4. No template overflows int32.
_FLOAT_VALUES = [
    *("{f} + {f}", "{f} - 2 * {f}", "({f} * {f}).tanh()", "{f}.sin()", "{f}.flip(0)", "{f}.clone()"),
    *("self.linear({f}).tanh()", "{f}.atan()", "{f}.cumsum(1) / 4", "{f} + ({i} % 5)", "{f} * ({i} > {i})"),
    *("{f} + rows.mean(0)", "{f} + rows[-1]", "{f} - rows[-3:].sum(0)", "{f} + rows[:2].amax(0)"),
]
_INTEGER_VALUES = [
    *(
        "{i}.maximum({i})",
        "{i}.minimum({i})",
        "-{i}",
        "{i}.abs()",
        "{i} % 16777259",
        "{i} // 3",
        "{i}.flip(1)",
    ),
    *("{i}.masked_fill({i} < 9, 0.0)", "torch.where({i} > {i}, {i}, {i})", "{i} - ({i} > 0).long()"),
]
_ALIASES = ["{x}", "{x}[:]", "{x}.view(12).view(3, 4)", "{x}.T.T", "{x}.detach()", "{x}.contiguous()"]
_WRITES = [
    "{x}.copy_({x})",
    "{x}.copy_({x})",
    "{x}[1].copy_({x}[2])",
    "{x}[:, :2] = {x}[:, 2:]",
    "{x}.neg_()",
]
_FLOAT_WRITES = [
    "{f}.add_({f})",
    "{f}.mul_(0.5)",
    "{f}[0].zero_()",
    "{f}.index_copy_(0, self.place, {f}[:1] + 1)",
]
_RESULTS = [
    "{f}",
    "{f}",
    "{i}",
    "{f}.view(4, 3)",
    "({i} // 4).sum(0)",
    "rows * {f}[0]",
    "({i} > 0).nonzero()",
]
# Each parameter list of `forward`, with a function that arranges the inputs as its (args, kwargs).
_SIGNATURES: dict[str, Callable[..., Inputs]] = {
    "x, y, n, rows, extra": lambda x, y, n, rows, extra: ((x, y, n, rows, extra), {}),
    "x, rows, extra, *, n, y": lambda x, y, n, rows, extra: ((x, rows, extra), {"y": y, "n": n}),
    "given, extra": lambda x, y, n, rows, extra: (({"x": x, "more": [y, n], "rows": rows}, extra), {}),
}


@dataclass(frozen=True)
class Method:
    """A generated `forward`, and the sizes that it is exported for."""

    source: str
    model: nn.Module
    # One of the functions in _SIGNATURES.
    arrange: Callable[..., Inputs]
    # The bounds of the first axis of `rows`.
    min_rows: int
    max_rows: int
    # The lower bound of the second axis of `grid`.
    min_width: int
    extras: Extras

    def inputs(self, rng: Random, count: int, width: int, extra: Sequence[torch.Tensor] = ()) -> Inputs:
        """Returns random (args, kwargs), with `count` rows and a `grid` that has `width` columns."""
        extra = extra or self.extras.inputs(rng, count, width)
        return self.arrange(floats(rng, 3), floats(rng, 3), integers(rng), floats(rng, count), extra)

    def calls(self, rng: Random) -> list[Inputs]:
        """Returns calls at and near the corners of the two dynamic ranges, and at a point between them."""
        sizes = [
            (self.max_rows, MAX_WIDTH),
            (self.min_rows, self.min_width),
            (5, 3),
            (self.min_rows + 1, MAX_WIDTH),
            (self.max_rows, self.min_width),
        ]
        return [self.inputs(rng, *size) for size in sizes]


class Unpacking(nn.Module):
    """A wrapper that takes (args, kwargs), since `ptekit.lower` takes one or the other but not both."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.inner(*args, **kwargs)


def case(seed: int) -> Case:
    rng = Random(seed)
    method = random_method(rng, is_traced_by_us=True)
    # A branch on sizes is refused before any backend sees it.
    while method.extras.has_branch:
        method = random_method(rng, is_traced_by_us=True)
    calls = method.calls(rng)
    if any(kwargs for _, kwargs in calls):
        return Case(Unpacking(method.model).eval(), calls)
    return Case(method.model, [args for args, _ in calls])


def random_method(rng: Random, *, is_traced_by_us: bool) -> Method:
    """Generates a method. Only a module that ptekit traces may clip a slice, or assign to a buffer."""
    # The tensors in scope, by their letter in the templates.
    names = {"f": ["x", "y", "self.a", "self.b", "self.c", "self.p"], "i": ["n", "self.m", "self.k"]}

    def filled(template: str, kind: str = "f") -> str:
        template = template.replace("{x}", "{" + kind + "}")
        return re.sub(r"\{([fi])\}", lambda match: rng.choice(names[match[1]]), template)

    signature = rng.choice(list(_SIGNATURES))
    lines = []
    if "given" in signature:
        lines.append('x, (y, n), rows = given["x"], given["more"], given["rows"]')
    for number in range(rng.randint(2, 9)):
        kind = rng.choice("ffi")
        draw = rng.random()
        if draw < 0.45:
            writes = _WRITES + _FLOAT_WRITES if kind == "f" else _WRITES
            lines.append(filled(rng.choice(writes), kind))
        elif draw < 0.52 and is_traced_by_us:
            lines.append(f"self.{rng.choice('abc')} = {filled(rng.choice(_FLOAT_VALUES))}")
        else:
            values = _ALIASES if draw > 0.88 else {"f": _FLOAT_VALUES, "i": _INTEGER_VALUES}[kind]
            lines.append(f"t{number} = {filled(rng.choice(values), kind)}")
            # Listing a new value twice makes later lines more likely to use it.
            names[kind] += [f"t{number}"] * 2
    results = ["self.a + 2 * self.b + 3 * self.c + self.p", *(filled(rng.choice(_RESULTS)) for _ in range(2))]
    extras = Extras("".join(lines), names["f"], is_traced_by_us=is_traced_by_us)
    lines += [*extras.lines, f"return {', '.join(results + extras.results)}"]
    body = "".join(f"    {line}\n" for line in lines)
    source = f"@torch.no_grad()\ndef forward(self, {signature}):\n{body}"
    min_rows = rng.choice([1, 2] if is_traced_by_us else [4, 5])
    return Method(
        source=source,
        model=_module(source, rng),
        arrange=_SIGNATURES[signature],
        min_rows=min_rows,
        max_rows=rng.choice([6, 9]),
        min_width=1 if is_traced_by_us else 2,
        extras=extras,
    )


def _module(source: str, rng: Random) -> nn.Module:
    """Compiles the source of `forward` into a module that has every attribute that the templates use."""
    scope = execute(source, f"<program {rng.getrandbits(32)}>", torch=torch, F=F)
    model = type("Program", (nn.Module,), {"forward": scope["forward"]})()
    model.linear = nn.Linear(4, 4)
    model.p = nn.Parameter(floats(rng, 3), requires_grad=False)
    model.linear.weight.data = floats(rng, 4)
    model.linear.bias.data = floats(rng, 4)[0]
    for buffer in "abc":
        model.register_buffer(buffer, floats(rng, 3), persistent=rng.random() < 0.8)
    for buffer, value in (("m", integers(rng)), ("k", integers(rng)), ("place", torch.tensor([1]))):
        model.register_buffer(buffer, value)
    add_attributes(model)
    return model.eval()


def floats(rng: Random, rows: int) -> torch.Tensor:
    """Returns rows of four floats between -1 and 1."""
    return torch.tensor([[rng.uniform(-1, 1) for _ in range(4)] for _ in range(rows)]).view(rows, 4)


def integers(rng: Random) -> torch.Tensor:
    """Returns integers near zero, near the end of float32's exact range, and near the end of int32."""
    centres = (0, 2**24, 2**31 - 9)
    values = [rng.choice([-1, 1]) * (rng.choice(centres) + rng.randint(-7, 7)) for _ in range(12)]
    return torch.tensor(values).view(3, 4)
