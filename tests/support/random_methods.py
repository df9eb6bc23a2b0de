"""Seeded random programs whose difficulty lies outside their operators: writes, aliases, calls and ranges."""

import linecache
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ptekit
from ptekit.tests.support.flows import by_transform_and_lower
from ptekit.tests.support.program_extras import MAX_WIDTH, Extras, add_attributes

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
    """A generated `forward`, and the sizes that it is exported for."""

    source: str
    model: nn.Module
    # One of the functions in _SIGNATURES.
    arrange: Callable
    # The bounds of the first axis of `rows`.
    min_rows: int
    max_rows: int
    # The lower bound of the second axis of `grid`.
    min_width: int
    extras: Extras

    def inputs(self, rng, count, width, extra=None):
        """Returns random (args, kwargs), with `count` rows and a `grid` that has `width` columns."""
        extra = extra or self.extras.inputs(rng, count, width)
        return self.arrange(_floats(rng, 3), _floats(rng, 3), _integers(rng), _floats(rng, count), extra)


@dataclass
class Case:
    """The methods of one program, and how to lower them."""

    methods: dict[str, Method]
    # Returns the program's bytes.
    lower: Callable
    # Whether the program checks its inputs. The standard flow cannot add checks.
    has_checks: bool = True


def random_method(rng, *, is_traced_by_us):
    """Generates a method. Only a module that ptekit traces may clip a slice, or assign to a buffer."""
    # The tensors in scope, by their letter in the templates.
    names = {"f": ["x", "y", "self.a", "self.b", "self.c", "self.p"], "i": ["n", "self.m", "self.k"]}

    def filled(template, kind="f"):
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


def _module(source, rng):
    """Compiles the source of `forward` into a module that has every attribute that the templates use."""
    filename = f"<program {rng.getrandbits(32)}>"
    scope = {"torch": torch, "F": F}
    # This lets tracebacks and the exporter show the generated lines.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), scope)
    model = type("Program", (nn.Module,), {"forward": scope["forward"]})()
    model.linear = nn.Linear(4, 4)
    model.p = nn.Parameter(_floats(rng, 3), requires_grad=False)
    model.linear.weight.data = _floats(rng, 4)
    model.linear.bias.data = _floats(rng, 4)[0]
    for buffer in "abc":
        model.register_buffer(buffer, _floats(rng, 3), persistent=rng.random() < 0.8)
    for buffer, value in (("m", _integers(rng)), ("k", _integers(rng)), ("place", torch.tensor([1]))):
        model.register_buffer(buffer, value)
    add_attributes(model)
    return model.eval()


def _floats(rng, rows):
    return torch.tensor([[rng.uniform(-1, 1) for _ in range(4)] for _ in range(rows)]).view(rows, 4)


def _integers(rng):
    """Returns integers near zero, near the end of float32's exact range, and near the end of int32."""
    centres = (0, 2**24, 2**31 - 9)
    values = [rng.choice([-1, 1]) * (rng.choice(centres) + rng.randint(-7, 7)) for _ in range(12)]
    return torch.tensor(values).view(3, 4)


def _example(method, rng, *, may_alias):
    """Returns the example (args, kwargs) to export a method with, and their dynamic shapes."""
    x = _floats(rng, 3)
    rows = _floats(rng, method.max_rows)
    shapes = torch.export.ShapesCollection()
    shapes[rows] = {0: Dim.DYNAMIC(min=method.min_rows, max=method.max_rows)}
    extra = method.extras.inputs(random.Random(method.source), method.max_rows, MAX_WIDTH)
    shapes[extra[0]] = {**shapes[rows], 1: Dim.DYNAMIC(min=method.min_width, max=MAX_WIDTH)}
    y = x if may_alias and rng.random() < 0.4 else _floats(rng, 3)
    return method.arrange(x, y, _integers(rng), rows, extra), shapes


class _Wrapped(nn.Module):
    """A wrapper that takes (args, kwargs), since `ptekit.lower` takes one or the other but not both."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, args, kwargs):
        return self.inner(*args, **kwargs)


def random_case(seed):
    rng = random.Random(seed)
    options = rng.choice(_OPTIONS)
    (flow,) = rng.choices(["module", "programs", "standard flow"], weights=[15, 4, 1])
    has_two_methods = flow == "programs" and rng.random() < 0.5
    names = ["forward", "other"] if has_two_methods else ["forward"]
    methods = {name: random_method(rng, is_traced_by_us=flow == "module") for name in names}
    examples = {name: _example(method, rng, may_alias=flow == "module") for name, method in methods.items()}
    if flow == "module":
        (args, kwargs), shapes = examples["forward"]
        model = methods["forward"].model
        inputs = args
        if kwargs:
            model = _Wrapped(model).eval()
            inputs = (args, kwargs)
        return Case(
            methods, lambda: ptekit.lower(model, inputs, dynamic_shapes=shapes, options=options).buffer
        )
    programs = {
        name: torch.export.export(methods[name].model, *inputs, dynamic_shapes=shapes)
        for name, (inputs, shapes) in examples.items()
    }
    if flow == "programs":
        return Case(methods, lambda: ptekit.lower(programs, options=options).buffer)
    return Case(methods, lambda: by_transform_and_lower(programs["forward"], **options)[0], has_checks=False)
