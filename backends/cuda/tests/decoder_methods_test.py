"""A decoder's `prefill` and `decode`: one cache, CUDA graphs, and rings."""

import json
import os
import tempfile

import pytest
import tokenizers
import torch
import transformers

import ptekit
from ptekit.backends.cuda.payload.manifest import Manifest
from ptekit.backends.cuda.simulator import simulator
from ptekit.backends.cuda.tests.programs import kernels, libraries, payloads
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.cuda_simulator import capturing_simulator, cuda_simulator
from ptekit.tests.support.decoders import WORDS, small, tokenizer
from ptekit.tests.support.processes import python

NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
TEXT = torch.randint(5, 90, (1, 160), generator=torch.Generator().manual_seed(0))


def lower(model, context, **settings):
    settings = {"tokenizer": tokenizer(), "backend": "cuda"} | settings
    return ptekit.lower(model, task="text-generation", context=context, **settings)


def call(method, start, stop):
    return method, (TEXT[:, start:stop], torch.tensor([start]))


@torch.no_grad()
def assert_right(model, calls, outputs):
    for (_, (tokens, position)), output in zip(calls, outputs, strict=True):
        assert_close(output, model(TEXT[:, : int(position) + tokens.shape[1]]).logits[:, -1], tolerance=1e-4)


@pytest.fixture(scope="module")
def llama():
    model = small("llama", num_hidden_layers=4, **NARROW)
    return model, lower(model, 12)


def test_replayed_tokens_are_right_and_share_their_cache_with_both_other_methods(llama):
    model, lowered = llama
    calls = [call("prefill", 0, 2), call("forward", 2, 4)]
    calls += [call("decode", position, position + 1) for position in range(4, 9)]
    # A rewind through one method is followed by the graph of another.
    calls += [call("forward", 3, 4), call("decode", 4, 5)]
    results = capturing_simulator.results(lowered, calls)
    assert_right(model, calls, [result.outputs for result in results])

    tokens = [result.launches for (name, _), result in zip(calls, results, strict=True) if name == "decode"]
    assert [launches[0].is_replayed for launches in tokens] == [False] * 3 + [True] * 3
    assert len({tuple((launch.name, launch.grid) for launch in launches) for launches in tokens}) == 1
    assert len(tokens[0]) == sum(kernel.token_launches for kernel in kernels(lowered))


def test_the_methods_share_one_library_in_which_a_layer_is_compiled_once(llama):
    _, lowered = llama
    assert len(libraries(lowered)) == 1
    assert len({payload.to_bytes() for payload in payloads(lowered)}) == 1
    # Only the layers' kernels run four times or more.
    assert sum(kernel.token_launches // 4 for kernel in kernels(lowered)) == 8
    assert sum(kernel.token_launches for kernel in kernels(lowered)) <= 4 * 8 + 5
    assert any("tl.dot" in each.source and "_mm_" in each.name and each.launches for each in kernels(lowered))
    (manifest,) = map(Manifest.of, libraries(lowered))
    assert manifest.least_token_bytes < manifest.token_bytes < 1.5 * manifest.least_token_bytes


def test_a_gap_is_an_error_whichever_method_filled_the_cache(llama, tmp_path):
    model, lowered = llama
    path, data = lowered.save(tmp_path / "m.pte")[:2]
    run = cuda_simulator._process.keep(path, data)
    with pytest.raises(CallRejected):
        run(*call("decode", 1, 2))
    run(*call("prefill", 0, 2))
    for refused in (call("decode", 3, 4), call("decode", 12, 13), call("decode", 2, 4)):
        with pytest.raises(ptekit.PtekitError):
            run(*refused)
    assert_right(model, [call("decode", 2, 3)], [run(*call("decode", 2, 3))])


@pytest.mark.extended
def test_a_loaded_program_follows_one_position_for_all_methods(llama, tmp_path):
    model, lowered = llama
    with ptekit.load(lowered.save(tmp_path / "m.pte")[0]) as program:
        calls = [call("prefill", 0, 2), call("decode", 2, 3)]
        assert_right(model, calls, [program.method(name)(*inputs) for name, inputs in calls])
        with pytest.raises(ptekit.PtekitError, match="the cache holds 3 tokens"):
            program(*call("forward", 4, 5)[1])


@pytest.mark.extended
def test_a_sliding_window_is_a_ring_that_refuses_a_rewind(tmp_path):
    model = small("mistral", num_hidden_layers=1, sliding_window=5, **NARROW)
    lowered = lower(model, 160)
    lengths = {weight.sizes[1] for weight in payloads(lowered)[0].weights if weight.name == "keys_0"}
    assert lengths == {5 + 128 - 1}
    path, data = lowered.save(tmp_path / "m.pte")[:2]
    run = cuda_simulator._process.keep(path, data)
    # The second chunk is the longest there is, and wraps around.
    calls = [call("prefill", 0, 20), call("prefill", 20, 148), call("decode", 148, 149)]
    assert_right(model, calls, [run(*each) for each in calls])
    for refused in (call("decode", 10, 11), call("decode", 149, 150)):
        with pytest.raises(CallRejected):
            run(*refused)
    assert_right(model, [call("prefill", 0, 2)], [run(*call("prefill", 0, 2))])
    assert ptekit.verify(path, model).passed

    whole = lower(model, 160, options={"rings": False})
    assert {weight.sizes[1] for weight in payloads(whole)[0].weights if weight.name == "keys_0"} == {160}


@pytest.mark.extended
def test_a_decoder_in_several_partitions_keeps_only_forward():
    model = small("llama", num_hidden_layers=1, **NARROW)
    report = ptekit.explain(
        model,
        task="text-generation",
        context=12,
        tokenizer=tokenizer(),
        backend="cuda",
        options={"operator_blocklist": "aten.silu"},
    )
    assert any("no decode method" in warning for warning in report.warnings)


_RUNNER = """
import ctypes, json, os, pathlib, sys
driver, program, tokenizer, data = sys.argv[1:]
ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)
from ptekit.backends.cuda.simulator import CUDA_GRAPH_OPTION, launches
launches.prepare(pathlib.Path(program))
import executorch.runtime
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
executorch.runtime.Runtime.get().backend_registry.set_option("CudaBackend", {CUDA_GRAPH_OPTION: "decode"})
pieces, replayed = [], []
def on_token(piece):
    pieces.append(piece)
    replayed.append(any(launch.is_replayed for launch in launches.take_launches()))
config = GenerationConfig(echo=False, max_new_tokens=7, temperature=0.0)
TextLLMRunner(program, tokenizer, data).generate("hello", config, on_token)
print("\\nreply:" + json.dumps(["".join(pieces), replayed]), flush=True)
os._exit(0)
"""


@pytest.mark.extended
def test_executorchs_own_runner_decodes_through_the_graph(tmp_path):
    # It reads no tokenizer of whole words.
    letters = tokenizers.ByteLevelBPETokenizer()
    letters.train_from_iterator(["hello"], special_tokens=WORDS[:3], show_progress=False)
    own = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(letters.to_str())
    )
    model = small("llama", num_hidden_layers=1, vocab_size=len(own), **NARROW)
    model.lm_head.weight.data[[token for token in range(len(own)) if not own.decode(token).isalpha()]] = 0
    program = tmp_path / "m.pte"
    lower(model, 16, tokenizer=own).save(program)
    with tempfile.NamedTemporaryFile(suffix=".so") as driver:
        driver.write(simulator().preload[0])
        driver.flush()
        files = (driver.name, program, program.with_suffix(".tokenizer.json"), program.with_suffix(".ptd"))
        finished = python("-c", _RUNNER, *map(os.fspath, files), TRITON_INTERPRET="1")
    assert "reply:" in finished.stdout, finished.stderr
    reply, replayed = json.loads(finished.stdout.partition("reply:")[2])
    prompt = torch.tensor([own.encode("hello")])
    assert reply == own.decode(model.generate(prompt, max_new_tokens=7, do_sample=False)[0, -7:])
    # The first token comes from the prompt, and the next three warm `decode` up.
    assert replayed == [False] * 4 + [True] * 3
