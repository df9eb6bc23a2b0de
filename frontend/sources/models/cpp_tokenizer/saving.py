"""Chooses the tokenizer's files to save, and says how ExecuTorch's tokenizers fare on them."""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.records.manifest.layout import CppTokenizer
from ptekit.frontend.records.task import CPP_TOKENIZER, SENTENCE_PIECE, TOKENIZER
from ptekit.frontend.sources.models.cpp_tokenizer.checking import (
    PLAIN_TEXTS,
    RARE_TEXTS,
    CppFile,
    differences,
    marked_up_texts,
)
from ptekit.frontend.sources.models.cpp_tokenizer.steps import flat_steps, supported_steps
from ptekit.frontend.sources.models.cpp_tokenizer.unigram import as_sentence_piece
from ptekit.frontend.sources.models.cpp_tokenizer.word_piece import as_bpe
from ptekit.frontend.sources.models.downloads import json_in


@dataclass(frozen=True)
class SavedTokenizer:
    # The contents of each file, by the suffix of its name.
    files: dict[str, bytes]
    # The steps with which transformers replaces those of the tokenizer.json, by their keys there.
    replaced_steps: dict[str, Any]
    cpp: CppTokenizer


def serialize_tokenizer(tokenizer: Any) -> SavedTokenizer:
    """Serializes a transformers tokenizer.

    The tokenizer.json gets steps that the C++ library has, if they are equivalent. A tokenizer that needs
    more than that gets a second file, and its tokenizer.json stays as other libraries expect it.
    """
    announce("checking the tokenizer")
    reference = copy.deepcopy(tokenizer.backend_tokenizer)
    reference.no_truncation()
    reference.no_padding()
    files = {TOKENIZER: reference.to_str().encode()}
    file = json.loads(files[TOKENIZER])
    texts = PLAIN_TEXTS | marked_up_texts(tokenizer)
    replaced_steps = {}
    try:
        match file["model"]["type"]:
            case "BPE":
                steps = supported_steps(file)
                cpp_file = CppFile(_as_json(file | steps) if steps else files[TOKENIZER])
                required = PLAIN_TEXTS if _has_foreign_steps(tokenizer, file) else texts
                is_equivalent = not steps or _agree(cpp_file, reference, required.values())
                suffix = TOKENIZER if is_equivalent else CPP_TOKENIZER
            case "WordPiece":
                cpp_file = CppFile(_as_json(as_bpe(file, reference)))
                suffix = CPP_TOKENIZER
                # The C++ class cannot tidy the spaces around punctuation, as WordPiece's decoder may.
                if hasattr(reference.decoder, "cleanup"):
                    reference.decoder.cleanup = False
            case "Unigram":
                cpp_file = as_sentence_piece(file, reference)
                suffix = SENTENCE_PIECE
                # SentencePiece takes a special token's name as text, so an app adds such tokens by their ids.
                texts = PLAIN_TEXTS
            case other:
                raise Refusal(f"it has no {other} model")
        problem = " and ".join(differences(cpp_file, reference, texts | RARE_TEXTS)) or None
    except Refusal as refusal:
        return SavedTokenizer(files, {}, CppTokenizer(problem=str(refusal)))
    if suffix == TOKENIZER:
        replaced_steps = {key: file[key] for key in steps}
    verdict = CppTokenizer(suffix, cpp_file.reader, cpp_file.bos, cpp_file.eos, problem)
    return SavedTokenizer(files | {suffix: cpp_file.contents}, replaced_steps, verdict)


def _as_json(file: Mapping[str, Any]) -> bytes:
    return json.dumps(file, ensure_ascii=False, separators=(",", ":")).encode()


def _has_foreign_steps(tokenizer: Any, file: Mapping[str, Any]) -> bool:
    """Says whether transformers has put `Metaspace` in place of steps of the model's own tokenizer.json.

    It does so for Llama 2, whose own file puts a space after each special token. Ours may then do so too.
    """

    def has_metaspace(contents: Mapping[str, Any]) -> bool:
        return any(step["type"] == "Metaspace" for step in flat_steps(contents, "pre_tokenizer"))

    if not (has_metaspace(file) and tokenizer.name_or_path):
        return False
    try:
        original = json_in(tokenizer.name_or_path, "tokenizer.json")
    except UsageError:
        # A tokenizer that the caller loaded may have come from a folder that has since been deleted.
        return False
    return original is not None and not has_metaspace(original)


def _agree(file: CppFile, reference: Any, texts: Iterable[str]) -> bool:
    """Says whether Hugging Face's library gives the same tokens with the file, for texts and for pairs."""
    rewritten = type(reference).from_str(file.contents.decode())
    inputs = [item for text in texts for item in (text, (text, text))]
    pairs = zip(rewritten.encode_batch(inputs), reference.encode_batch(inputs), strict=True)
    return all((one.ids, one.type_ids) == (other.ids, other.type_ids) for one, other in pairs)
