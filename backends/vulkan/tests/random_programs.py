"""The conformance suite's random chains of layers, as Vulkan programs under random options."""

import random
from dataclasses import dataclass

import torch
from torch import nn

from ptekit.frontend.conformance.suites.random_layers import random_chain

# Even small programs must split for this: textures of 12 and 64, buffers of 64 KiB and 2,048 elements.
TINY = "tiny@12/64/65536/32+ALWAYS_IM2COL+FLAT_READBACK+FLOAT16"
_OVERRIDES = [{"storage_type_override": "buffer"}, {"memory_layout_override": "width"}]


@dataclass
class Case:
    model: nn.Module
    program: torch.export.ExportedProgram
    calls: list
    options: dict


def random_case(seed):
    rng = random.Random(seed)
    chain = random_chain(rng, seed)
    options = {"exact_gelu": True} | ({"texture_limits": (4, 8, 8)} if rng.random() < 0.15 else {})
    options |= rng.choice([{}] * 6 + _OVERRIDES)
    if chain.has_long_axis:
        options.pop("texture_limits", None)
    elif seed % 8 in (1, 6):
        options |= {"targets": TINY if seed % 8 == 6 else "adreno8"}
    example = chain.inputs[0]
    axis = chain.dynamic_axis
    dynamic_shapes = None if axis is None else ({axis: torch.export.Dim.AUTO(max=example.shape[axis])},)
    program = torch.export.export(chain.model, (example,), dynamic_shapes=dynamic_shapes)
    calls = [[x] for x in (*chain.inputs, example) if is_admitted(program, x)]
    return Case(chain.model, program, calls, options)


def is_admitted(program, *inputs):
    """Says whether the program takes these inputs. Export may have restricted or fixed the dynamic axis."""
    try:
        program.module()(*inputs)
    except (AssertionError, IndexError, RuntimeError):
        return False
    return True
