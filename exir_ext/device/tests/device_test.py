"""Tests of parsing devices, and of the configuration that places tensors on them."""

import re

import pytest
import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.exir_ext.device import Device, DeviceOptions, executorch_config, target_device
from ptekit.exir_ext.errors import UsageError


def specs(*values):
    return [CompileSpec("target_device", value) for value in values]


@pytest.mark.parametrize(
    ("value", "canonical"),
    [
        ("cuda", "cuda:0"),
        (b" CUDA : 01\n", "cuda:1"),
        ("Cpu", "cpu"),
        ("cpu:0", "cpu"),
        ("cuda:127", "cuda:127"),
        (torch.device("cuda", 2), "cuda:2"),
    ],
)
def test_partitioners_write_the_canonical_name(value, canonical):
    assert DeviceOptions.parse({"target_device": value}).to_compile_specs() == specs(canonical.encode())


@pytest.mark.parametrize(
    "text",
    [
        "cuda:-1",
        "cuda:one",
        "cuda:128",
        "cuda:",
        "cuda:1:2",
        "cuda:1.0",
        "cuda:²",
        "cpu:1",
        "vulkan",
        "",
        "cuda:" + "9" * 5000,
    ],
)
def test_a_bad_device_is_quoted(text):
    with pytest.raises(UsageError, match=re.escape(repr(text))):
        Device.parse(text)


@pytest.mark.parametrize(
    "read", [target_device, lambda given: DeviceOptions.from_compile_specs(given).target_device]
)
def test_two_specs_must_agree(read):
    assert str(read(specs(b"cuda", b"CUDA:0"))) == "cuda:0"
    with pytest.raises(UsageError, match="disagree: 'cuda' and 'cuda:1'"):
        read(specs(b"cuda", b"cuda:1"))


def test_the_config_takes_further_settings_but_not_its_own():
    assert executorch_config("device", segment_alignment=4096).segment_alignment == 4096
    with pytest.raises(UsageError, match="memory_planning_pass"):
        executorch_config(memory_planning_pass=None)
    with pytest.raises(UsageError, match="Valid: device, host"):
        executorch_config("gpu")
