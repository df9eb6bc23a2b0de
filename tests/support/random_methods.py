"""Seeded random programs whose difficulty lies outside their operators: writes, aliases, calls and ranges."""

import linecache
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.tests.support.flows import by_transform_and_lower
from ptekit.tests.support.program_extras import WIDEST, Extras, add_attributes

# Every tensor is 3x4, apart from `rows`, which is n x 4. None of these overflows int32.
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
_SIGNATURES = {
    "x, y, n, rows, extra": lambda x, y, n, rows, extra: ((x, y, n, rows, extra), {}),
    "x, rows, extra, *, n, y": lambda x, y, n, rows, extra: ((x, rows, extra), {"y": y, "n": n}),
    "given, extra": lambda x, y, n, rows, extra: (({"x": x, "more": [y, n], "rows": rows}, extra), {}),
}
_OPTIONS = [
    *[{}] * 5,
    {"operator_allowlist": []},
    {"operator_blocklist": ["aten.add", "aten.clone"]},
    {"downcast_64_bit": False},
    {"storage_type_override": "buffer"},
]


@dataclass
class Method:
    source: str
    model: nn.Module
    arrange: object
    # Of the first axis of `rows`.
    low: int
    high: int
    # The least size of the second axis of `grid`.
    narrowest: int
    extras: Extras

    def inputs(self, rng, count, width, extra=None):
        extra = extra or self.extras.inputs(rng, count, width)
        return self.arrange(_floats(rng, 3), _floats(rng, 3), _integers(rng), _floats(rng, count), extra)


@dataclass
class Case:
    methods: dict[str, Method]
    # Gives the program's bytes.
    lower: Callable
    # The standard flow cannot add any.
    has_checks: bool = True


def random_method(rng, *, is_traced_by_us):
    """Only a module that ptekit traces may clip a slice, or assign to a buffer."""
    names = {"f": ["x", "y", "self.a", "self.b", "self.c", "self.p"], "i": ["n", "self.m", "self.k"]}

    def filled(template, kind="f"):
        parts = template.replace("{x}", f"{{{kind}}}").split("{")
        return parts[0] + "".join(rng.choice(names[part[0]]) + part[2:] for part in parts[1:])

    signature = rng.choice(list(_SIGNATURES))
    lines = ['x, (y, n), rows = given["x"], given["more"], given["rows"]'] * ("given" in signature)
    for number in range(rng.randint(2, 9)):
        kind, choice = rng.choice("ffi"), rng.random()
        if choice < 0.45:
            lines.append(filled(rng.choice(_WRITES + _FLOAT_WRITES * (kind == "f")), kind))
        elif choice < 0.52 and is_traced_by_us:
            lines.append(f"self.{rng.choice('abc')} = {filled(rng.choice(_FLOAT_VALUES))}")
        else:
            values = _ALIASES if choice > 0.88 else {"f": _FLOAT_VALUES, "i": _INTEGER_VALUES}[kind]
            lines.append(f"t{number} = {filled(rng.choice(values), kind)}")
            names[kind] += [f"t{number}"] * 2
    results = ["self.a + 2 * self.b + 3 * self.c + self.p", *(filled(rng.choice(_RESULTS)) for _ in range(2))]
    extras = Extras("".join(lines), names["f"], is_traced_by_us=is_traced_by_us)
    lines += [*extras.lines, f"return {', '.join(results + extras.results)}"]
    source = f"@torch.no_grad()\ndef forward(self, {signature}):\n" + "".join(
        f"    {line}\n" for line in lines
    )
    low = rng.choice([1, 2] if is_traced_by_us else [4, 5])
    model, high = _module(source, rng), rng.choice([6, 9])
    return Method(source, model, _SIGNATURES[signature], low, high, 1 if is_traced_by_us else 2, extras)


def _module(source, rng):
    name, scope = f"<program {rng.getrandbits(32)}>", {"torch": torch, "F": F}
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), scope)
    model = type("Program", (nn.Module,), {"forward": scope["forward"]})()
    model.linear, model.p = nn.Linear(4, 4), nn.Parameter(_floats(rng, 3), requires_grad=False)
    for weight in model.linear.parameters():
        weight.data = _floats(rng, 4)[: len(weight) if weight.dim() == 2 else 1].squeeze(0)
    for buffer in "abc":
        model.register_buffer(buffer, _floats(rng, 3), persistent=rng.random() < 0.8)
    for buffer, value in (("m", _integers(rng)), ("k", _integers(rng)), ("place", torch.tensor([1]))):
        model.register_buffer(buffer, value)
    add_attributes(model)
    return model.eval()


def _floats(rng, rows):
    return torch.tensor([[rng.uniform(-1, 1) for _ in range(4)] for _ in range(rows)]).view(rows, 4)


def _integers(rng):
    near = (0, 2**24, 2**31 - 9)
    return torch.tensor(
        [rng.choice([-1, 1]) * (rng.choice(near) + rng.randint(-7, 7)) for _ in range(12)]
    ).view(3, 4)


def _example(method, rng, *, may_alias):
    x, rows = _floats(rng, 3), _floats(rng, method.high)
    shapes = torch.export.ShapesCollection()
    shapes[rows] = {0: Dim.DYNAMIC(min=method.low, max=method.high)}
    extra = method.extras.inputs(random.Random(method.source), method.high, WIDEST)
    shapes[extra[0]] = {**shapes[rows], 1: Dim.DYNAMIC(min=method.narrowest, max=WIDEST)}
    y = x if may_alias and rng.random() < 0.4 else _floats(rng, 3)
    return method.arrange(x, y, _integers(rng), rows, extra), shapes


class _Wrapped(nn.Module):
    """`ptekit.lower` takes positional arguments or keywords, and not both."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, args, kwargs):
        return self.inner(*args, **kwargs)


def random_case(seed):
    rng = random.Random(seed)
    options, way = rng.choice(_OPTIONS), rng.choices(["module", "programs", "standard flow"], [15, 4, 1])[0]
    names = ["forward", "other"][: 1 + (way == "programs" and rng.random() < 0.5)]
    methods = {name: random_method(rng, is_traced_by_us=way == "module") for name in names}
    examples = {name: _example(method, rng, may_alias=way == "module") for name, method in methods.items()}
    if way == "module":
        (args, kwargs), shapes = examples["forward"]
        model, inputs = methods["forward"].model, args
        if kwargs:
            model, inputs = _Wrapped(model).eval(), (args, kwargs)
        return Case(
            methods, lambda: ptekit.lower(model, inputs, dynamic_shapes=shapes, options=options).buffer
        )
    programs = {
        name: torch.export.export(methods[name].model, *inputs, dynamic_shapes=shapes)
        for name, (inputs, shapes) in examples.items()
    }
    if way == "programs":
        return Case(methods, lambda: ptekit.lower(programs, options=options).buffer)
    return Case(methods, lambda: by_transform_and_lower(programs["forward"], **options)[0], has_checks=False)
