"""The conformance suite's random methods, as Vulkan programs under random options and flows."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.export import Dim

import ptekit
from ptekit.frontend.conformance.suites.method_extras import MAX_WIDTH
from ptekit.frontend.conformance.suites.random_methods import (
    Method,
    Unpacking,
    floats,
    integers,
    random_method,
)
from ptekit.tests.support.flows import by_transform_and_lower

_OPTIONS = [
    *[{}] * 5,
    {"operator_allowlist": []},
    {"operator_blocklist": ["aten.add", "aten.clone"]},
    {"downcast_64_bit": False},
    {"storage_type_override": "buffer"},
]


@dataclass
class Case:
    """The methods of one program, and how to lower them."""

    methods: dict[str, Method]
    # Returns the program's bytes.
    lower: Callable
    # Whether the program checks its inputs. The standard flow cannot add checks.
    has_checks: bool = True


def _example(method, rng, *, may_alias):
    """Returns the example (args, kwargs) to export a method with, and their dynamic shapes."""
    x = floats(rng, 3)
    rows = floats(rng, method.max_rows)
    shapes = torch.export.ShapesCollection()
    shapes[rows] = {0: Dim.DYNAMIC(min=method.min_rows, max=method.max_rows)}
    extra = method.extras.inputs(random.Random(method.source), method.max_rows, MAX_WIDTH)
    shapes[extra[0]] = {**shapes[rows], 1: Dim.DYNAMIC(min=method.min_width, max=MAX_WIDTH)}
    y = x if may_alias and rng.random() < 0.4 else floats(rng, 3)
    return method.arrange(x, y, integers(rng), rows, extra), shapes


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
            model = Unpacking(model).eval()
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
