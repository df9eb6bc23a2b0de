"""Quantized weights in Inductor's kernels."""

import re

import torch
from torch import nn
from torchao import quantization as ao

import ptekit
from ptekit.backends.cuda.tests.programs import is_whole, kernels, payloads
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.quantized import TiedDecoder, by_torchao, lower_quantized, token_ids


def test_quantized_weights_are_unpacked_inside_the_kernels(tmp_path):
    """One program has every encoding, since each program takes seconds to compile."""
    asymmetric = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), mapping_type=ao.MappingType.ASYMMETRIC)
    model = Function(
        lambda m, ids, image, x: (m.decoder(ids), m.arrived(m.narrow(m.conv(image).flatten(1))), m.rough(x)),
        decoder=TiedDecoder(),
        rough=seeded(nn.Linear(64, 16)).bfloat16(),
        conv=seeded(nn.Conv2d(3, 8, 3)),
        narrow=seeded(nn.Linear(72, 64)),
        arrived=by_torchao(seeded(nn.Linear(64, 16)), asymmetric),
    )
    inputs = token_ids(50, 2, 3), randn(2, 3, 5, 5), randn(2, 64).bfloat16()
    options = {"module_encodings": "decoder.mix:int8,narrow:fp16"}
    lowered, reference = lower_quantized(model, inputs, backend="cuda", quantize="int4", options=options)
    assert is_whole(lowered.report)
    ((*results, rough),), (*expected, expected_rough) = cuda_simulator(lowered, [inputs]), reference(*inputs)
    assert_close(results, expected)
    assert_close(rough, expected_rough, 1e-2)

    biases = 4 * (64 + 8 + 64 + 16) + 2 * 16
    stored = {weight.key: weight.bytes for weight in payloads(lowered)[0].weights}
    assert sum(stored.values()) == sum(each.bytes for each in lowered.report.weights) + biases
    matmuls = [
        kernel.source
        for kernel in kernels(lowered)
        if "tl.dot" in kernel.source and "KERNEL_H" not in kernel.source
    ]
    assert [bool(re.search(r"'\*(u8|i8|fp16)'", source)) for source in matmuls] == [True] * 5
    assert ptekit.inspect(lowered.save(tmp_path / "m.pte")[0]).module_bytes["decoder.mix"] == 64 * (64 + 8)
