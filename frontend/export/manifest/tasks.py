"""Describes a task's model for its manifest."""

from ptekit.exir_ext.decoder_style import DECODE, PREFILL
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.frontend.records.manifest.layout import SpecialToken, TokenizerEntry
from ptekit.frontend.records.task import CHAT_TEMPLATE, TOKENIZER, TaskRecord
from ptekit.frontend.sources.models.descriptions import Description, hugging_face_source
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.base.prepared import PreparedTask


def describe_task(source: TaskModel, prepared: PreparedTask) -> Description:
    record = prepared.record
    # An embedder may have no config, so this takes one only if the task has read it.
    config = vars(source).get("config")
    output_names = {name: method.output_names for name, method in prepared.methods.items()}
    if prepared.has_decode_method:
        output_names |= dict.fromkeys((PREFILL, DECODE), output_names["forward"])
    return Description(
        source=hugging_face_source(source.name, config, source.pretrained),
        task=record.task,
        processing=prepared.processing,
        output_names=output_names,
        tokenizer=_tokenizer_entry(source, record) if record.has_tokenizer else None,
        dtype=dtype_name(source.dtype),
    )


def _tokenizer_entry(source: TaskModel, record: TaskRecord) -> TokenizerEntry:
    tokenizer = source.tokenizer
    special_tokens = {
        role.removesuffix("_token"): SpecialToken(text, tokenizer.convert_tokens_to_ids(text))
        for role, text in sorted(tokenizer.special_tokens_map.items())
        if isinstance(text, str) and tokenizer.convert_tokens_to_ids(text) is not None
    }
    return TokenizerEntry(
        file=TOKENIZER,
        chat_template=CHAT_TEMPLATE if tokenizer.chat_template else None,
        vocabulary=record.vocabulary,
        special_tokens=special_tokens,
        stop_tokens=record.stops,
        cpp=source.saved_tokenizer.cpp,
    )
