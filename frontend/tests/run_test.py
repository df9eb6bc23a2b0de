"""`export --task`, `run` and `verify`, as commands."""

import re
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import ptekit
from ptekit.frontend.sources.models.hubs import from_hub
from ptekit.tests.support.commands import assert_refused, invoke, result_of
from ptekit.tests.support.decoders import WORDS, saved, small, tokenizer
from ptekit.tests.support.runners import needs_vulkan_runtime

CONTEXT = 160
SMALL_DECODER = {
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """Returns a model that never ends its reply, its name, and its file."""
    folder, model = tmp_path_factory.mktemp("chat"), small("llama")
    model.lm_head.weight.data[:5] = 0
    name, program = saved(model, folder / "model"), folder / "chat.pte"
    written = result_of("export", name, "--task", "text-generation", "--context", CONTEXT, "-o", program)
    assert written["files"] == [
        str(folder / f"chat{end}")
        for end in (".pte", ".tokenizer.json", ".chat_template.jinja", ".manifest.json")
    ]
    return model, name, program


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count)[
        0, len(prompt) :
    ].tolist()


def test_run_streams_the_reply_that_transformers_gives(chat):
    model, _, program = chat
    words = " ".join(WORDS[token] for token in greedy(model, [1, 3, 9, 10, 3], 6))
    lines = invoke("run", program, "--prompt", "w1 w2", "--max-tokens", 6).stdout.splitlines()
    assert lines[:2] == [words, ""]
    assert lines[2].startswith("ran on") and ("interpreter" in lines[2] or "real Vulkan" in lines[2])
    assert lines[3].startswith("generated       6 tokens, ") and lines[3].endswith("tokens/s")


def test_run_takes_a_long_prompt_in_chunks_and_stops_at_the_context(chat):
    model, _, program = chat
    prompt = [8 + number % 80 for number in range(CONTEXT - 3)]
    reply = result_of("run", program, "--raw", "--prompt", " ".join(WORDS[token] for token in prompt))
    assert (reply["tokens"], reply["stopped_by"]) == (greedy(model, prompt, 4), "context")


def test_the_name_of_a_special_token_in_a_prompt_stays_text(chat):
    model, _, program = chat
    reply = result_of("run", program, "--prompt", "w1 <user>", "--max-tokens", 3)
    assert (reply["prompt_tokens"], reply["tokens"]) == (7, greedy(model, [1, 3, 9, 5, 7, 6, 3], 3))


def test_verify_tries_prefilling_decoding_and_rewinding(chat, tmp_path):
    _, name, program = chat
    found = result_of("verify", program, name)
    assert {trial["values"] for trial in found["trials"]} == {"prefilling", "decoding", "rewinding"}
    assert found["unchecked"] == []
    other = ptekit.verify(
        program, small("llama", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    )
    assert not other.passed


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_verify_finds_the_quantized_weights_again(chat, is_calibrated, tmp_path):
    (text := tmp_path / "text.txt").write_bytes("\ufeffw1 w2 w3\r\n".encode() * 30)
    flags = ["--calibrate", text] * is_calibrated + ["--context", 16, "--quantize", "int4", "--verify"]
    found = result_of("export", chat[1], "--task", "text-generation", *flags, "-o", tmp_path / "m.pte")[
        "verification"
    ]
    assert (found["passed"], found["unchecked"], found["rtol"]) == (True, [], 1e-4)
    assert found["quantization"]["error"] > 1e-3


@needs_vulkan_runtime
def test_executorchs_own_runner_answers(tmp_path):
    # It reads no tokenizer of whole words.
    letters = tokenizers.ByteLevelBPETokenizer()
    letters.train_from_iterator(["hello"], special_tokens=WORDS[:3], show_progress=False)
    own = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(letters.to_str())
    )
    model, program = small("llama", vocab_size=len(own)), tmp_path / "m.pte"
    model.lm_head.weight.data[[token for token in range(len(own)) if not own.decode(token).isalpha()]] = 0
    ptekit.lower(model, task="text-generation", context=160, tokenizer=own).save(program)
    script = """
import ctypes, os, sys
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from executorch.extension.pybindings import portable_lib
ctypes.CDLL(os.environ["PTEKIT_VULKAN_RUNTIME"], ctypes.RTLD_GLOBAL)
pieces, config = [], GenerationConfig(echo=False, max_new_tokens=5, temperature=0.0)
runner = TextLLMRunner(*sys.argv[1:])
runner.generate("hello", config, pieces.append)
print("reply:" + "".join(pieces), flush=True)
try:
    for turn in range(2, 99):
        runner.generate("hello" * 19, config, pieces.append)
except RuntimeError:
    print(f"refused:{turn}", flush=True)
os._exit(0)
"""
    command = sys.executable, "-c", script, program, program.with_suffix(".tokenizer.json")
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search("reply:(.*)", output)[1] == own.decode(greedy(model, own.encode("hello"), 5))
    # The runner takes a context that is longer than a chunk for a ring, so only the file can stop it.
    first, later = (len(own.encode(prompt)) + 4 for prompt in ("hello", "hello" * 19))
    assert f"refused:{2 + (160 - first) // later}\n" in output


def test_mistakes_in_running_are_named(chat, tmp_path):
    _, _, program = chat
    assert_refused(
        f"the prompt has 203 tokens, and the context of {program} is 160",
        "run",
        program,
        "--prompt",
        "w1 " * 200,
    )
    assert_refused("the prompt is empty", "run", program, "--raw", "--prompt", "")
    assert_refused("give it a --prompt", "run", program)
    assert_refused(
        "keep chat.tokenizer.json beside it", "run", shutil.copy(program, tmp_path), "--prompt", "w1"
    )
    ptekit.lower(torch.nn.Tanh(), (torch.ones(2),)).save(plain := tmp_path / "plain.pte")
    assert_refused("was not exported with --task", "run", plain, "--prompt", "w1")


def test_mistakes_in_exporting_are_named(chat, tmp_path):
    model, name, _ = chat
    model.save_pretrained(tmp_path / "bare")
    headless = saved(model.model, tmp_path / "headless")
    for cause, *arguments in [
        ("there is no tokenizer for", f"hf:{tmp_path / 'bare'}", "--task", "text-generation"),
        ("has no weights for lm_head.weight", headless, "--task", "text-generation"),
        (
            "(llama) does not suit automatic-speech-recognition",
            name,
            "--task",
            "automatic-speech-recognition",
        ),
        ("(llama) does not suit text2text-generation", name, "--task", "text2text-generation"),
        ("Did you mean 'text-generation'", name, "--task", "text_generation"),
        ("beyond the 2048 positions", name, "--task", "text-generation", "--context", 4096),
        ("4 or more, not 0", name, "--task", "text-generation", "--context", 0),
        ("are for a task", name, "--context", 64),
        ("leave out --input", name, "--task", "text-generation", "--input", "1x4:int64"),
        ("a task is for a transformers model", "timm:resnet18", "--task", "text-generation"),
    ]:
        assert_refused(cause, "export", *arguments, "-o", tmp_path / "m.pte")
    assert not list(tmp_path.glob("m.*"))


def exported(model, task, folder):
    ptekit.lower(model, options={"exact_gelu": True}, task=task, context=12, tokenizer=tokenizer()).save(
        folder / "m.pte"
    )
    return folder / "m.pte"


def test_run_translates(tmp_path):
    model = small(
        "t5",
        transformers.AutoModelForSeq2SeqLM,
        num_hidden_layers=1,
        num_decoder_layers=1,
        d_kv=8,
        d_ff=48,
        decoder_start_token_id=0,
    )
    program = exported(model, "text2text-generation", tmp_path)
    expected = model.generate(torch.tensor([[9, 10, 11]]), do_sample=False, max_new_tokens=5)[0, 1:].tolist()
    assert result_of("run", program, "--prompt", "w1 w2 w3", "--max-tokens", 5)["tokens"] == expected
    assert ptekit.verify(program, model).passed


def test_run_embeds(tmp_path):
    model = small("bert", transformers.AutoModel, num_hidden_layers=1)
    program = exported(model, "feature-extraction", tmp_path)
    vector = result_of("run", program, "--prompt", "w1 w2")["embedding"]
    # sentence-transformers applies the tokenizer's chat template.
    torch.testing.assert_close(torch.tensor(vector), model(torch.tensor([[1, 3, 9, 10, 3]]))[0][0].mean(0))
    assert ptekit.verify(program, model).passed


@pytest.mark.parametrize(
    ("family", "settings", "shapes"),
    [
        ("whisper", {"num_mel_bins": 8, "max_source_positions": 10, **SMALL_DECODER}, [(1, 8, 20), (1, 8)]),
        ("t5", {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1}, [(1, 32), (1, 8)]),
        ("bart", SMALL_DECODER, [(1, 32)]),
        ("wav2vec2", {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}, [(1, 16_000)]),
        ("videomae", {"image_size": 32, "num_frames": 4}, [(1, 4, 3, 32, 32)]),
    ],
)
def test_with_no_task_a_hub_model_gets_inputs_that_it_runs_on(family, settings, shapes, tmp_path):
    small(family, transformers.AutoModel, **settings).config.save_pretrained(tmp_path)
    module, examples, _ = from_hub("hf", str(tmp_path), False, torch.float32)
    assert [x.shape for x in examples] == shapes
    assert module(*examples)[0].isfinite().all()


@pytest.mark.parametrize(
    ("name", "shape"), [("mc3_18", (1, 3, 16, 112, 112)), ("lraspp_mobilenet_v3_large", (1, 3, 520, 520))]
)
def test_torchvision_models_get_the_inputs_of_their_weights(name, shape):
    assert from_hub("torchvision", name, False, torch.float32)[1][0].shape == shape
