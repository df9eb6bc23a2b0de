"""The tokenizer that is saved beside a task's file."""

import json

import pytest
import tokenizers
import transformers
from pytorch_tokenizers import CppHFTokenizer
from tokenizers import decoders, normalizers

import ptekit
from ptekit.frontend.sources.models.cpp_tokenizer.saving import serialize_tokenizer
from ptekit.frontend.sources.models.tokenizer import load_tokenizer
from ptekit.tests.support.commands import result_of
from ptekit.tests.support.decoders import small

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
TEXTS = ["hello there", "the  hole\nhere é"]


def save_llama_2_tokenizer(folder, **settings):
    """Saves a tokenizer with the steps of Llama 2's own tokenizer.json, and a small vocabulary."""
    merges = [("h", "e"), (SPACE, "he"), ("l", "l"), (SPACE, "t"), ("r", "e")]
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *f"{SPACE}helotr", *map("".join, merges)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    own = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    own.add_special_tokens(special)
    own.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    own.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    own.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    own.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return transformers.AutoTokenizer.from_pretrained(folder)


def in_executorch(path, texts):
    tokenizer = CppHFTokenizer()
    tokenizer.load(str(path))
    return [tokenizer.encode(text, 1, 0) for text in texts]


def test_llama_2s_tokenizer_loads_in_executorch_and_run_keeps_transformers_tokens(tmp_path):
    template = "{{ bos_token }}he{{ eos_token }}{{ messages[0].content }}"
    library = save_llama_2_tokenizer(tmp_path, chat_template=template)
    model = small("llama", vocab_size=len(library), num_hidden_layers=1)
    lowered = ptekit.lower(model, task="text-generation", context=24, tokenizer=tmp_path)
    program, written, *_ = lowered.save(tmp_path / "m.pte")
    found = in_executorch(written, TEXTS)
    assert found == in_executorch(tmp_path / "tokenizer.json", TEXTS) == library(TEXTS).input_ids
    assert "loads the .tokenizer.json, but gives other ids for special tokens: " in str(lowered.report)

    # The model's own file would put a space after each special token.
    prompt = library.apply_chat_template([{"role": "user", "content": "tell"}], return_tensors="pt").input_ids
    reply = result_of("run", program, "--prompt", "tell", "--max-tokens", 3)
    expected = model.generate(prompt, max_new_tokens=3)[0, prompt.shape[1] :].tolist()
    assert (reply["prompt_tokens"], reply["tokens"]) == (prompt.shape[1], expected)


def test_words_keep_their_spaces_when_a_runner_decodes_one_token_at_a_time(tmp_path):
    library = save_llama_2_tokenizer(tmp_path)
    (written := tmp_path / "m.json").write_bytes(serialize_tokenizer(library).files[".tokenizer.json"])
    streamed = []
    for path in (tmp_path / "tokenizer.json", written):
        tokenizer = CppHFTokenizer()
        tokenizer.load(str(path))
        streamed.append("".join(map(tokenizer.decode, tokenizer.encode("hello there"))))
    assert streamed == ["hellothere", " hello there"]


def test_a_setting_that_overrides_the_models_own_file_is_kept(tmp_path):
    library = save_llama_2_tokenizer(tmp_path, add_prefix_space=False)
    (written := tmp_path / "m.tokenizer.json").write_bytes(
        serialize_tokenizer(library).files[".tokenizer.json"]
    )
    assert in_executorch(written, TEXTS) == library(TEXTS).input_ids
    assert in_executorch(written, TEXTS) != in_executorch(tmp_path / "tokenizer.json", TEXTS)


def test_a_tokenizer_with_custom_code_is_refused(tmp_path):
    save_llama_2_tokenizer(tmp_path)
    config = {"tokenizer_class": "MyTokenizer", "auto_map": {"AutoTokenizer": ["mine.MyTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ptekit.PtekitError, match=r"is custom code \(mine.MyTokenizer\)"):
        load_tokenizer(tmp_path, "the model")
