"""A decoder's layers of one kind are traced once, with the same outcome as if each were traced."""

from dataclasses import replace

import pytest
import torch
from torch.fx import map_arg

import ptekit
from ptekit.exir_ext.graph.aliases import storage_of
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.provenance import modules, source_line
from ptekit.frontend.export import tasks
from ptekit.frontend.tasks.decoders import causal
from ptekit.tests.support.decoder_zoo import small_decoder
from ptekit.tests.support.decoders import RECURRENT, small, tokenizer

CONTEXT = 16


def method_of(model):
    return causal.causal_decoder(model, CONTEXT, torch.float32).method


def originals_of(method):
    """Returns, for the number of each repeated layer, that of its original."""
    numbers = {layer: path.rpartition(".")[2] for path, layer in method.module.named_modules()}
    return {int(numbers[each.layer]): int(numbers[each.original]) for each in method.repeated_layers}


def outline(program):
    """Describes a graph, with its layouts, aliasing and origins, but without the names of its calls."""
    numbers = {node: f"%{number}" for number, node in enumerate(program.graph.nodes)}
    storages = {}

    def layout(tensor):
        storage = storages.setdefault(storage_of(tensor), len(storages))
        return str((tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), storage))

    return [
        (
            node.target,
            map_arg((node.args, node.kwargs), numbers.get),
            list(map(layout, tensors_of(node))),
            modules(node),
            source_line(node),
        )
        for node in numbers
    ]


@pytest.fixture
def traces(monkeypatch):
    """Lists the number of nodes in each of PyTorch's traces."""
    sizes = []
    trace_call = tasks.trace_call

    def counted(*arguments):
        program = trace_call(*arguments)
        sizes.append(len(program.graph.nodes))
        return program

    monkeypatch.setattr(tasks, "trace_call", counted)
    return sizes


def lfm2():
    return small("lfm2", num_hidden_layers=5, layer_types=RECURRENT["lfm2"]["layer_types"] * 2 + ["conv"])


def mistral_with_windows():
    kinds = ["sliding_attention", "full_attention"] * 2
    return small("ministral", num_hidden_layers=4, head_dim=8, layer_types=kinds, sliding_window=5)


@pytest.mark.parametrize(
    ("build", "originals"),
    [(lfm2, {2: 0, 3: 1, 4: 0}), (mistral_with_windows, {2: 0, 3: 1})],
)
def test_the_graph_is_that_of_a_whole_trace(build, originals, traces):
    method = method_of(build())
    assert originals_of(method) == originals
    repeated = tasks.trace_method(method)
    whole = tasks.trace_method(replace(method, repeated_layers=()))
    assert outline(repeated) == outline(whole)
    assert len(traces) == 2 and traces[0] < 0.8 * traces[1]


def test_a_layer_that_hands_on_more_than_it_returns_is_traced():
    model = small("llama", num_hidden_layers=3)
    kept = []
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, result: kept.append(result))
    model.model.norm.register_forward_hook(lambda _, __, result: result + kept.pop())
    assert originals_of(method_of(model)) == {2: 0}


def test_a_layer_may_get_its_own_slice_of_an_input(traces):
    settings = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 0}
    method = method_of(small_decoder("gemma4_text", per_layer_config=None, **settings))
    assert originals_of(method) == {1: 0}
    whole = replace(method, repeated_layers=())
    assert outline(tasks.trace_method(method)) == outline(tasks.trace_method(whole))
    assert len(traces) == 2


def test_the_file_is_that_of_a_whole_trace(monkeypatch):
    model = small("llama", num_hidden_layers=3)
    settings = {"task": "text-generation", "context": CONTEXT, "tokenizer": tokenizer(), "quantize": "int4"}
    repeated = ptekit.lower(model, **settings)
    monkeypatch.setattr(causal, "find_repeated_layers", lambda _: [])
    whole = ptekit.lower(model, **settings)
    assert repeated.buffer == whole.buffer
    assert repeated.report.weights == whole.report.weights


def with_a_setting(layer):
    layer.self_attn.scaling *= 1 + 1e-6


def with_a_setting_for_long_texts(layer):
    layer.mlp.longest = 1000


def with_a_hook(layer):
    layer.mlp.register_forward_hook(lambda _, __, result: result * 1.000001)


def with_tied_weights(layer):
    layer.mlp.up_proj.weight = layer.mlp.gate_proj.weight


@pytest.mark.parametrize(
    "change", [with_a_setting, with_a_setting_for_long_texts, with_a_hook, with_tied_weights]
)
def test_a_layer_that_differs_in_any_way_is_of_its_own_kind(change):
    model = small("llama", num_hidden_layers=3)
    change(model.model.layers[1])
    assert originals_of(method_of(model)) == {2: 0}


def test_layers_that_use_their_own_number_differ():
    model = small("gpt2", num_hidden_layers=3, scale_attn_by_inverse_layer_idx=True)
    assert originals_of(method_of(model)) == {}


def with_a_shared_module(layers):
    layers[1].mlp.act_fn = layers[0].mlp.act_fn


def with_inputs_changed_in_place(layers):
    for layer in layers:
        layer.input_layernorm.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2))


@pytest.mark.parametrize("change", [with_a_shared_module, with_inputs_changed_in_place])
def test_every_layer_is_traced_where_copies_would_not_do(change):
    model = small("llama")
    change(model.model.layers)
    method = method_of(model)
    assert originals_of(method) == {1: 0}
    whole = replace(method, repeated_layers=())
    assert outline(tasks.trace_method(method)) == outline(tasks.trace_method(whole))


def test_every_layer_is_traced_if_the_copies_fail_the_check(traces):
    model = small("llama")
    method = method_of(model)
    (repeat,) = method.repeated_layers
    first, second = (layer.mlp for layer in model.model.layers)
    wrong = repeat._replace(weights={**repeat.weights, first.up_proj.weight: second.gate_proj.weight})
    program = tasks.trace_method(replace(method, repeated_layers=[wrong]))
    assert len(traces) == 2
    assert outline(program) == outline(tasks.trace_method(replace(method, repeated_layers=())))
