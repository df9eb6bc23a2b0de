"""Seeded random programs whose difficulty lies outside their operators: writes, aliases, calls and ranges."""

import copy
import linecache
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import ptekit
from ptekit.exir_ext.pte.files import PteFile
from ptekit.tests.support.doors import by_transform_and_lower

RIGHT, REFUSED = "right", "refused, with the cause"
FAULTS = ("wrong", "fails at run time", "fails to export, with no cause")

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
    "x, y, n, rows": lambda x, y, n, rows: ((x, y, n, rows), {}),
    "x, rows, *, n, y": lambda x, y, n, rows: ((x, rows), {"y": y, "n": n}),
    "given": lambda x, y, n, rows: (({"x": x, "more": [y, n], "rows": rows},), {}),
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


def random_method(rng, *, is_traced_by_us):
    """Only a module that ptekit traces may clip a slice, or assign to a buffer."""
    names = {"f": ["x", "y", "self.a", "self.b", "self.c", "self.p"], "i": ["n", "self.m", "self.k"]}

    def filled(template, kind="f"):
        parts = template.replace("{x}", f"{{{kind}}}").split("{")
        return parts[0] + "".join(rng.choice(names[part[0]]) + part[2:] for part in parts[1:])

    signature = rng.choice(list(_SIGNATURES))
    lines = ['x, (y, n), rows = given["x"], given["more"], given["rows"]'] * (signature == "given")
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
    lines.append(f"return {', '.join(results)}")
    source = f"@torch.no_grad()\ndef forward(self, {signature}):\n" + "".join(
        f"    {line}\n" for line in lines
    )
    low = rng.choice([1, 2] if is_traced_by_us else [4, 5])
    return Method(source, _module(source, rng), _SIGNATURES[signature], low, rng.choice([6, 9]))


def _module(source, rng):
    name, scope = f"<program {rng.getrandbits(32)}>", {"torch": torch}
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
    return model.eval()


def _floats(rng, rows):
    return torch.tensor([[rng.uniform(-1, 1) for _ in range(4)] for _ in range(rows)])


def _integers(rng):
    near = (0, 2**24, 2**31 - 9)
    return torch.tensor(
        [rng.choice([-1, 1]) * (rng.choice(near) + rng.randint(-7, 7)) for _ in range(12)]
    ).view(3, 4)


def inputs_of(method, rng, rows):
    return method.arrange(_floats(rng, 3), _floats(rng, 3), _integers(rng), _floats(rng, rows))


def _example(method, rng, *, may_alias):
    x, rows = _floats(rng, 3), _floats(rng, method.high)
    shapes = torch.export.ShapesCollection()
    shapes[rows] = {0: Dim.DYNAMIC(min=method.low, max=method.high)}
    y = x if may_alias and rng.random() < 0.4 else _floats(rng, 3)
    return method.arrange(x, y, _integers(rng), rows), shapes


class _Wrapped(nn.Module):
    """`ptekit.lower` takes positional arguments or keywords, and not both."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, args, kwargs):
        return self.inner(*args, **kwargs)


def lowered_case(seed):
    """The methods by name, and their program."""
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
        return methods, lambda: ptekit.lower(model, inputs, dynamic_shapes=shapes, options=options).buffer
    programs = {
        name: torch.export.export(methods[name].model, *inputs, dynamic_shapes=shapes)
        for name, (inputs, shapes) in examples.items()
    }
    if way == "programs":
        return methods, lambda: ptekit.lower(programs, options=options).buffer
    return methods, lambda: by_transform_and_lower(programs["forward"], **options)[0]


def outcome(seed, run):
    """What becomes of a program over five calls of each method, and the details."""
    methods, lower = lowered_case(seed)
    sources, eager = (
        "".join(method.source for method in methods.values()),
        copy.deepcopy({name: each.model for name, each in methods.items()}),
    )
    try:
        buffer = lower()
    except ptekit.PtekitError as error:
        return FAULTS[2] if str(error).startswith("cannot lower") else REFUSED, f"{error}\n{sources}"
    rng = random.Random(seed)
    for plan in PteFile(buffer).program.execution_plan:
        method = methods[plan.name]
        calls = [
            inputs_of(method, rng, rows) for rows in (method.high, method.low, 5, method.low + 1, method.high)
        ]
        try:
            outputs = run(buffer, [_leaves(inputs) for inputs in calls], plan.name)
        except ptekit.PtekitError as error:
            return FAULTS[1], f"{error}\n{sources}"
        for number, (inputs, returned) in enumerate(zip(calls, outputs, strict=True)):
            try:
                _compare(eager[plan.name], inputs, returned, plan)
            except AssertionError as error:
                return FAULTS[0], f"call {number} of {plan.name}: {error}\n{sources}"
    return RIGHT, sources


def _leaves(inputs):
    return tree_leaves(tree_map_only(torch.Tensor, torch.clone, inputs))


def _compare(model, inputs, returned, plan):
    """The results, and each input as the call leaves it."""
    before, expected = _leaves(inputs), tree_leaves(model(*inputs[0], **inputs[1]))
    written = dict(zip(plan.outputs[: -len(expected)], returned, strict=False))
    after = [written.get(index, old) for index, old in zip(plan.inputs, before, strict=True)]
    for actual, wanted in zip(
        [*returned[-len(expected) :], *after], [*expected, *tree_leaves(inputs)], strict=True
    ):
        scale = max(1, wanted.abs().max().item()) if wanted.is_floating_point() else 0
        torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-4 * scale)
