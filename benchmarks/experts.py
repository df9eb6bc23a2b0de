"""Measures each form of a layer of experts on the Vulkan runtime: the bytes that it moves, and its time."""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from unittest import mock

import psutil
import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import ptekit
from ptekit.backends.vulkan.ops import experts as rule
from ptekit.benchmarks.splitting import bytes_moved
from ptekit.frontend.tasks.decoders.experts import use_expert_operator
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import export, randn
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

_WIDTH = 512
_INNER = 256
_PROMPT = 32
# A call is repeated until it has taken this much CPU time.
_SECONDS = 1.0
# `sorted` is transformers' own implementation, as `compute_experts_densely` rewrites it.
_FORMS = {None: ("sorted", "dense", "gathered"), "int4": ("sorted", "dense")}

Inputs = tuple[torch.Tensor, ...]


def _layer(experts: int, form: str) -> torch.nn.Module:
    config = transformers.Qwen3MoeConfig(
        hidden_size=_WIDTH,
        moe_intermediate_size=_INNER,
        num_experts=experts,
        experts_implementation="grouped_mm",
    )
    layer = Qwen3MoeExperts(config).requires_grad_(False)
    for weight in layer.parameters():
        weight.copy_(randn(*weight.shape) / weight.shape[-1] ** 0.5)
    if form != "sorted":
        use_expert_operator(layer)
    return layer.eval()


def _inputs(tokens: int, experts: int, choices: int) -> Inputs:
    shares, chosen = randn(tokens, experts).softmax(-1).topk(choices)
    return randn(tokens, _WIDTH), chosen, shares


def _runtime_seconds() -> float:
    """Returns the CPU time so far of the runtime's process, in which lavapipe runs."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def _milliseconds(call: Callable[..., object], inputs: Inputs) -> float:
    """Returns the mean CPU time of a call, after one that has resized the graph."""
    call(*inputs)
    start = _runtime_seconds()
    count = 0
    while (elapsed := _runtime_seconds() - start) < _SECONDS:
        call(*inputs)
        count += 1
    return 1000 * elapsed / count


def _print_row(experts: int, choices: int, quantize: str | None, form: str) -> None:
    layer = _layer(experts, form)
    token, prompt = (_inputs(tokens, experts, choices) for tokens in (1, _PROMPT))
    forced = mock.patch.object(rule, "gathering_pays", lambda *_: form == "gathered")
    with nullcontext() if form == "sorted" else forced:
        # A file has only the bounds of its sizes, so a token's bytes come from a file for one token.
        for_token = ptekit.lower(export(layer, *token), quantize=quantize).buffer
        lowered = ptekit.lower(export(layer, *prompt, dynamic=[{0: _PROMPT}] * 3), quantize=quantize)
    with real_runtime.loaded(lowered.buffer) as call:
        if not quantize:
            assert_close([call(*token), call(*prompt)], [layer(*token), layer(*prompt)])
        times = [_milliseconds(call, inputs) for inputs in (token, prompt)]
    cells = (
        f"{choices} of {experts}",
        quantize or "float32",
        form,
        sum(len(gpu_calls(graph)) for graph in vulkan_graphs(lowered.buffer)),
        len(lowered.report.cpu_operators),
        *(f"{bytes_moved(buffer) / 1e6:.1f}" for buffer in (for_token, lowered.buffer)),
        *(f"{milliseconds:.0f}" for milliseconds in times),
    )
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mixtures", nargs="*", default=["4/32", "4/64"], help="as CHOICES/EXPERTS")
    settings = parser.parse_args()
    if not HAS_VULKAN_RUNTIME:
        sys.exit("PTEKIT_VULKAN_RUNTIME is not set")
    print(
        "| Experts | Weights | Form | Calls | On the CPU | MB, token | MB, prompt | ms, token | ms, prompt |"
    )
    for mixture in settings.mixtures:
        choices, experts = map(int, mixture.split("/"))
        for quantize, forms in _FORMS.items():
            for form in forms:
                _print_row(experts, choices, quantize, form)


if __name__ == "__main__":
    main()
