"""Whole image classifiers, and small transformers."""

from functools import lru_cache

import pytest
import torch

from ptekit.tests.support import pretrained, vision
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import by_lower, by_to_backend, by_transform_and_lower
from ptekit.tests.support.models import export, randn
from ptekit.tests.support.payloads import cpu_kernels, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

X, OTHER = randn(1, 3, 224, 224), randn(1, 3, 224, 224, seed=1) + torch.linspace(-2, 2, 224)


@lru_cache(maxsize=1)
def lowered(name, flow):
    model = vision.classifier(name)
    return model, *flow(export(model, X), exact_gelu=True)


@on_each_runner
@pytest.mark.parametrize(
    ("name", "flow"),
    [
        *((name, by_lower) for name in vision.NAMES),
        ("mobilenet_v3_small", by_transform_and_lower),
        ("convnext_tiny", by_transform_and_lower),
        ("resnet18", by_to_backend),
    ],
    scope="module",
)
def test_one_partition_with_eagers_answers(name, flow, run):
    model, buffer, report = lowered(name, flow)
    assert (len(report.partitions), report.cpu_operators, report.approximations) == (1, [], [])
    assert (len(vulkan_graphs(buffer)), cpu_kernels(buffer)) == (1, [])
    # A model whose output ignored its input would hide any fault.
    assert (model(X) - model(OTHER)).abs().max() > 0.05 * model(X).abs().max()
    assert_matches_eager(run, buffer, model, [X], [OTHER])


@on_each_runner
def test_dynamic_batch_and_image_size(run):
    model = vision.classifier("mobilenet_v3_small", size=64)
    for x, axes, smaller in [
        (randn(3, 3, 64, 64), {0: 3}, randn(2, 3, 64, 64)),
        (randn(1, 3, 96, 96), {2: 96, 3: 96}, randn(1, 3, 65, 83)),
    ]:
        buffer, report = by_lower(export(model, x, dynamic=[axes]))
        assert (len(report.partitions), report.cpu_operators) == (1, [])
        assert_matches_eager(run, buffer, model, [x], [smaller])


@on_each_runner
@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama"])
def test_transformer_with_padding_at_three_lengths(family, run):
    model = pretrained.small_text_model(family)
    calls = [pretrained.tokens(2, length) for length in (32, 17, 2)]
    buffer, report = by_lower(export(model, *calls[0], dynamic=[{1: 32}] * 2), exact_gelu=True)
    assert (len(report.partitions), report.cpu_operators) == (1, [])
    assert_matches_eager(run, buffer, model, *calls)
