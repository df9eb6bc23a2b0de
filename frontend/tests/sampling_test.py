"""`export --samples` with `--quantize`, and what a bundle then allows."""

import pytest
import torch

import ptekit
from ptekit.frontend.bundling.trials import trials_of
from ptekit.frontend.records.samples import read_samples
from ptekit.tests.support.commands import result_of
from ptekit.tests.support.decoders import saved, small

COUNTER = """
import torch

class Counter(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 32)
        self.register_buffer("total", torch.ones(2, 32))

    def forward(self, x, *, gain):
        return {"y": self.total.add_(super().forward(x)) * gain}

def model():
    torch.manual_seed(0)
    return Counter().eval(), {"x": torch.randn(2, 64), "gain": torch.randn(32)}
"""


def export(folder, *arguments):
    files = folder / "m.pte", folder / "m.samples.ptd"
    result_of("export", *arguments, "--quantize=int4", "-o", files[0], "--samples", files[1])
    return files


@pytest.mark.parametrize("is_decoder", [False, True])
def test_samples_come_from_the_quantized_weights(tmp_path, is_decoder):
    (tmp_path / "net.py").write_text(COUNTER)
    program, samples = (
        export(tmp_path, saved(small("llama"), tmp_path / "llama"), "--task=text-generation", "--context=24")
        if is_decoder
        else export(tmp_path, f"{tmp_path}/net.py:model")
    )
    calls = read_samples(samples)["forward"]
    assert len(calls) == (7 if is_decoder else 1)
    with ptekit.load(program) as loaded:
        for inputs, (expected,) in calls:
            actual = loaded(*inputs) if is_decoder else loaded(x=inputs[0], gain=inputs[1])["y"]
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    assert [each.tolerance for each in trials_of(program, None)] == [1e-4]
    # These could be from the model before it was quantized.
    ptekit.save_samples(samples, {"forward": calls})
    assert [each.tolerance for each in trials_of(program, None)] == [0.3]
