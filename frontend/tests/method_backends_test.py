"""A backend for each method of a program."""

import pytest
import torch

import ptekit
from ptekit.exir_ext.errors import UsageError

INPUTS = (torch.randn(2, 64, generator=torch.Generator().manual_seed(0)),)


class Named(torch.nn.Module):
    """One linear layer, under a module path of its own."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.add_module(name, torch.nn.Linear(64, 64))

    def forward(self, x):
        return getattr(self, self.name)(x)


@pytest.fixture(scope="module")
def methods():
    torch.manual_seed(0)
    return {name: torch.export.export(Named(name).eval(), INPUTS) for name in ("first", "second")}


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)


def backends_in(report):
    return {partition.method: partition.backend for partition in report.partitions}


@pytest.mark.parametrize(
    "backend",
    [
        {"first": "vulkan", "second": ["xnnpack"]},
        ["first=vulkan", "second=xnnpack"],
        ["xnnpack", "first=vulkan"],
        "second=xnnpack",
    ],
)
def test_each_method_gets_its_own_backend(methods, backend):
    report = ptekit.explain(methods, backend=backend, require_full=True)
    assert backends_in(report) == {"first": "vulkan", "second": "xnnpack"}


def test_each_method_is_quantized_for_its_backend_and_verify_repeats_that(methods, tmp_path):
    lowered = ptekit.lower(
        methods,
        backend="second=xnnpack",
        quantize="int4",
        calibration=[INPUTS],
        options={"module_encodings": "second:int8"},
        require_full=True,
    )
    assert [weight.encoding[:4] for weight in lowered.report.weights] == ["int4", "int8"]
    result = ptekit.verify(lowered.save(tmp_path / "m.pte")[0], methods, calibration=[INPUTS])
    assert result.passed
    assert not [note for note in result.unchecked if "quantized weights" in note]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "secnd=xnnpack"}, "method 'secnd'.*second"),
        ({"backend": {"second": []}}, "the list of backends is empty"),
        ({"backend": "second=xnnpack", "quantize": "auto"}, "auto chooses for one backend"),
    ],
)
def test_a_bad_choice_is_refused(methods, settings, message):
    with pytest.raises(UsageError, match=message):
        ptekit.lower(methods, **settings)
