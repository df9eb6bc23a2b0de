"""Tests of parsing options, and of writing them as compile specs."""

from dataclasses import dataclass

import pytest
import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.dialects._ops import ops

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.options import Options, boolean, option


@dataclass(frozen=True)
class Example(Options):
    fast: bool = option(True, boolean, "")
    level: int = option(1, int, "")


def test_options_survive_as_compile_specs():
    options = Example.parse({"fast": " No ", "level": "3"})
    assert options.to_compile_specs() == [CompileSpec("fast", b"\0"), CompileSpec("level", b"3")]
    assert Example.from_compile_specs(options.to_compile_specs()) == Example(fast=False, level=3)
    assert Example().to_compile_specs() == []


@pytest.mark.parametrize(
    "value",
    [
        "aten.view.default",
        "aten::view.default",
        "[view.default]",
        [torch.ops.aten.view.default],
        ops.edge.aten.view_copy.default,
    ],
)
def test_operators_have_one_spelling(value):
    assert Example.parse({"operator_blocklist": value}).operator_blocklist == ("aten.view.default",)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"fats": True},
            "unknown option 'fats'. Did you mean 'fast'. Valid: check_inputs, fast, keep_small_partitions",
        ),
        ({"fast": "maybe"}, "bad value 'maybe' for option fast: expected true or false"),
        ({"operator_blocklist": "aten.rellu"}, "'aten.rellu' is not an operator"),
        ({"nn_module_blocklist": [3]}, "expected module paths"),
        (["fast"], "must be a dict"),
    ],
)
def test_bad_options_are_named(values, message):
    with pytest.raises(UsageError, match=message):
        Example.parse(values)
