"""The files for ExecuTorch's C++ tokenizers, against Hugging Face's tokenizers."""

import random
from string import ascii_lowercase

import pytest
import pytorch_tokenizers
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.sources.models.cpp_tokenizer import checking
from ptekit.frontend.sources.models.cpp_tokenizer.checking import PLAIN_TEXTS, CppFile, differences
from ptekit.frontend.sources.models.cpp_tokenizer.saving import serialize_tokenizer
from ptekit.tests.support import decoders as small_models

SPECIAL = ["<unk>", "<s>", "</s>"]
ENDS = [("</s>", 2), ("<s>", 1)]
# These are not the texts that the export checks.
TEXTS = ["Über the lazy DOGS?! ✓ 文a本", "fox♥fox , quickly...", "한국 Việt Nam 42", "o" * 100, "o" * 101]


def trained(model, trainer, normalizer=None, pre_tokenizer=None, decoder=None, post_processor=None):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoder
    tokenizer.post_processor = post_processor
    # The last texts are left out, so that some characters are unknown.
    tokenizer.train_from_iterator([*list(PLAIN_TEXTS.values())[:6], ascii_lowercase], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, sep_token="</s>")


def byte_level(**steps):
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    steps |= {"pre_tokenizer": pre_tokenizers.ByteLevel(False), "decoder": decoders.ByteLevel()}
    return trained(models.BPE(), trainer, **steps)


def saved_and_checked(library, folder):
    """Saves the tokenizer, and asserts that the C++ class gives its ids. Returns what was saved."""
    saved = serialize_tokenizer(library)
    (path := folder / f"m{saved.cpp.file}").write_bytes(saved.files[saved.cpp.file])
    cpp = getattr(pytorch_tokenizers, f"Cpp{saved.cpp.reader}")()
    cpp.load(str(path))
    draw = random.Random(0)
    texts = [*TEXTS, *("".join(draw.choices("".join(TEXTS[:3]), k=12)) for _ in range(100))]
    if saved.cpp.reader == "SPTokenizer":
        # Segmentations of a repeated letter are tied.
        texts = [text for text in texts if "ooo" not in text]
    assert [cpp.encode(text, saved.cpp.bos, saved.cpp.eos) for text in texts] == library(texts).input_ids
    return saved


def test_word_piece_gets_a_second_file_and_keeps_its_own(tmp_path):
    library = trained(
        models.WordPiece(unk_token="<unk>"),
        trainers.WordPieceTrainer(vocab_size=300, special_tokens=SPECIAL),
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
        decoders.WordPiece(),
        processors.BertProcessing(*ENDS),
    )
    saved = saved_and_checked(library, tmp_path)
    assert (saved.cpp.file, saved.cpp.problem) == (".cpp_tokenizer.json", None)
    assert saved.files[".tokenizer.json"].decode() == library.backend_tokenizer.to_str()


def test_word_piece_whose_words_cannot_be_spelled_gets_no_second_file():
    words = tokenizers.Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2, "zebra": 3}))
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    saved = serialize_tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=words))
    assert list(saved.files) == [".tokenizer.json"] and "single letters" in saved.cpp.problem


def test_unigram_gets_a_sentence_piece_model_with_the_same_ids(tmp_path):
    library = trained(
        models.Unigram(),
        trainers.UnigramTrainer(vocab_size=200, special_tokens=SPECIAL, unk_token="<unk>"),
        pre_tokenizer=pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]),
        decoder=decoders.Metaspace(),
        post_processor=processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)]),
    )
    library.add_special_tokens({"additional_special_tokens": ["<extra>"]})
    verdict = saved_and_checked(library, tmp_path).cpp
    assert (verdict.file, verdict.bos, verdict.eos) == (".spiece.model", 0, 1)


def test_robertas_special_tokens_are_added(tmp_path):
    library = byte_level(post_processor=processors.RobertaProcessing(*ENDS, add_prefix_space=False))
    saved = saved_and_checked(library, tmp_path)
    assert (list(saved.files), saved.cpp.problem) == ([".tokenizer.json"], None)
    written = tokenizers.Tokenizer.from_file(str(tmp_path / "m.tokenizer.json")).encode(*TEXTS[:2])
    expected = library.backend_tokenizer.encode(*TEXTS[:2])
    assert (written.ids, written.offsets) == (expected.ids, expected.offsets)


def test_nfc_keeps_accents_and_the_report_names_what_it_lacks(tmp_path):
    library = byte_level(normalizer=normalizers.NFC())
    verdict = saved_and_checked(library, tmp_path).cpp
    assert verdict.file == ".tokenizer.json"
    assert verdict.problem == "gives other ids for uncomposed Hangul, unsorted marks"


@pytest.mark.parametrize(
    ("scheme", "suffix"), [("always", ".tokenizer.json"), ("first", ".cpp_tokenizer.json")]
)
def test_metaspace_is_replaced_in_place_only_if_that_changes_no_ids(tmp_path, scheme, suffix):
    library = trained(
        models.BPE(unk_token="<unk>"),
        trainers.BpeTrainer(vocab_size=300, special_tokens=SPECIAL),
        pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme=scheme),
        decoder=decoders.Metaspace(),
    )
    verdict = saved_and_checked(library, tmp_path).cpp
    assert verdict.file == suffix
    assert verdict.problem == (None if scheme == "always" else "gives other ids for special tokens")


def test_the_report_says_why_a_tokenizer_does_not_load_and_the_library_logs_nothing(capfd):
    unknown_step = serialize_tokenizer(byte_level(normalizer=normalizers.Lowercase()))
    assert "since it has no Lowercase step: use the model's tokenizer in Hugging" in str(unknown_step.cpp)
    assert "since it has no WordLevel model" in str(serialize_tokenizer(small_models.tokenizer()).cpp)
    assert "tokenizers:" not in capfd.readouterr().err


def test_a_crash_of_the_library_is_a_verdict(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text("import os; os.abort()")
    monkeypatch.setattr(checking, "__file__", str(tmp_path / "checking.py"))
    with pytest.raises(Refusal, match="crashes"):
        differences(CppFile(b""), small_models.tokenizer().backend_tokenizer, PLAIN_TEXTS)
