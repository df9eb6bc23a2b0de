"""Models to quantize, and reference models that have the weights which a quantized file should hold."""

import torch

import ptekit
from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.graph.programs import copy_program
from ptekit.tests.support.models import seeded


def lower_quantized(model, *args, **keywords):
    """Returns the result of `ptekit.lower`, and a function that runs the quantized graph in PyTorch."""
    stages = {}

    def keep(name, program):
        if name.endswith("-quantized"):
            stages[name] = copy_program(program)

    with record_stage.listening(keep):
        lowered = ptekit.lower(model, *args, **keywords)
    return lowered, lambda *inputs: evaluate(stages["forward-quantized"], inputs)


def by_torchao(model, config, kinds=torch.nn.Linear):
    from torchao.quantization import quantize_

    quantize_(model, config, lambda module, _: isinstance(module, kinds))
    return model


def by_pt2e(model, inputs, *more_calls, **settings):
    """Returns an ExportedProgram quantized by ExecuTorch's XNNPACK quantizer, the usual one for PT2E."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack.get_symmetric_quantization_config(**settings)
    observed = prepare_pt2e(
        torch.export.export(model, inputs).module(), xnnpack.XNNPACKQuantizer().set_global(config)
    )
    for call in (inputs, *more_calls):
        observed(*call)
    return torch.export.export(convert_pt2e(observed), inputs)


class TiedDecoder(torch.nn.Module):
    def __init__(self, rows=50, width=64):
        super().__init__()
        self.table, self.mix = torch.nn.Embedding(rows, width), torch.nn.Linear(width, width)
        self.head = torch.nn.Linear(width, rows, bias=False)
        self.head.weight = self.table.weight
        seeded(self)

    def forward(self, ids):
        return self.head(self.mix(self.table(ids)).tanh())


def small_cnn():
    nn = torch.nn
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16)]
    return seeded(
        nn.Sequential(
            *layers, nn.Conv2d(16, 24, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10)
        )
    )


def token_ids(rows, *shape):
    """Returns random indices into a table of `rows` rows, which include its first row and its last."""
    ids = torch.randint(rows, shape, generator=torch.Generator().manual_seed(sum(shape)))
    ids.view(-1)[0], ids.view(-1)[-1] = 0, rows - 1
    return ids
