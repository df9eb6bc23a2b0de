"""Generates a reply or a transcript with transformers' `generate`, under the model's generation config."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError, first_line, unknown_name
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.tasks.base.session import Query, Session
from ptekit.frontend.tasks.decoders.file_backed import FileBackedModel, FileBackedWhisper
from ptekit.frontend.tasks.decoders.reply import Reply, ReplyWriter

# These settings choose another search than one token at a time, another cache, or another type of result.
_IGNORED_SETTINGS = {
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
    *("num_return_sequences", "penalty_alpha", "dola_layers", "constraints", "force_words_ids"),
    *("use_mtp", "prompt_lookup_num_tokens", "assistant_early_exit", "is_assistant"),
    *("cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config"),
    *("return_dict_in_generate", "output_attentions", "output_hidden_states", "output_logits"),
    *("output_scores", "max_time"),
}
# Dividing logits by a lower temperature would overflow.
_LEAST_TEMPERATURE = 1e-20


def write_reply(model: FileBackedModel, session: Session, prompt: list[int], writer: ReplyWriter) -> None:
    """Generates the tokens that follow the prompt, or the start token if the model has an encoder."""
    record = session.record
    query = session.query
    settings = _settings(record, query)
    length = 1 if model.config.is_encoder_decoder else len(prompt)
    limit, limit_name = _most_tokens(settings, query, length, record.context)
    inputs = torch.tensor([prompt])
    with _generating(model, settings | {"max_new_tokens": limit, "max_length": None}, writer.reply):
        sequence = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            streamer=writer,
            tokenizer=session.vocabulary.tokenizer,
        )[0]
    has_ended = int(sequence[-1]) in record.stops and settings.get("forced_eos_token_id") is None
    if len(sequence) - length >= limit and not has_ended:
        writer.reply.stopped_by = limit_name


def write_transcript(
    model: FileBackedWhisper, session: Session, spectrogram: torch.Tensor, writer: ReplyWriter
) -> None:
    """Transcribes a recording. A long one goes in windows, each from the end of the last whole segment."""
    record = session.record
    query = session.query
    settings = _settings(record, query)
    frames = spectrogram.shape[-1]
    is_long = frames > record.settings["features"]["nb_max_frames"]
    # The limits are for one window, and the file's context may be shorter than the model's.
    settings["max_length"] = min(settings.get("max_length") or record.context, record.context)
    if query.max_tokens and not is_long:
        settings |= {"max_length": min(query.max_tokens, record.context), "max_new_tokens": None}
    with _generating(model, settings, writer.reply):
        sequence = model.generate(
            spectrogram,
            language=_language(settings, query.language),
            temperature=settings["temperature"] if query.temperature else 0.0,
            # Only as an argument does this make `generate` keep the scores that it then needs.
            logprob_threshold=settings.get("logprob_threshold"),
            return_timestamps=True if is_long else None,
            monitor_progress=lambda done: announce(f"transcribing, {int(done[0, 0]) / frames:.0%} done"),
        )[0]
    # The timestamps come after this token in the vocabulary.
    last_text_token = settings.get("no_timestamps_token_id", record.vocabulary)
    tokens = [token for token in sequence.tolist() if token <= last_text_token and token not in record.stops]
    writer.reply.tokens += tokens[: query.max_tokens]
    writer.end()
    if query.max_tokens and len(tokens) >= query.max_tokens:
        writer.reply.stopped_by = "max-tokens"
    elif model.longest_sequence + 1 >= record.context:
        writer.reply.stopped_by = "context"


def _settings(record: TaskRecord, query: Query) -> dict[str, Any]:
    """Returns the recorded generation config, adapted to the file and to the user's flags."""
    settings = {name: value for name, value in record.generation.items() if name not in _IGNORED_SETTINGS}
    settings |= {"use_cache": False, "do_sample": query.temperature > 0}
    if len(record.stops) == 1:
        # Whisper's rules for timestamps take a number, and no list.
        settings["eos_token_id"] = record.stops[0]
    else:
        settings["eos_token_id"] = record.stops or None
    if query.temperature:
        # Unless the model has a top_k, transformers would draw from only 50 tokens.
        settings = {"top_k": 0, **settings, "temperature": max(query.temperature, _LEAST_TEMPERATURE)}
    return settings


def _most_tokens(settings: dict[str, Any], query: Query, length: int, context: int) -> tuple[int, str]:
    """Returns the most tokens that may follow `length` others, and what sets that limit."""
    # The last token is never fed back, so it needs no row in the cache.
    limits = [(context - length + 1, "context")]
    if query.max_tokens:
        limits.append((query.max_tokens, "max-tokens"))
    else:
        configured = settings.get("max_new_tokens") or (settings.get("max_length") or 0) - length
        if configured > 0:
            limits.append((configured, "max-length"))
    return min(limits)


def _language(settings: dict[str, Any], asked: str | None) -> str | None:
    """Checks the language that the user asked for, and returns the one to give to `generate`."""
    known = [name.strip("<|>") for name in settings.get("lang_to_id", ())]
    if asked and asked not in (known or ["en"]):
        raise unknown_name("language", asked, known or ["en"])
    # A model for English alone takes no language.
    return asked if known and settings.get("is_multilingual", True) else None


@contextmanager
def _generating(model: FileBackedModel, settings: dict[str, Any], reply: Reply) -> Iterator[None]:
    """Sets the generation config for a block that calls `generate`, and records the speed in `reply`.

    transformers' warnings are about arguments that the command does not have, so they are silenced.
    """
    model.step_seconds.clear()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        model.generation_config = transformers.GenerationConfig(**settings)
        yield
    except PtekitError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise PtekitError(f"cannot follow the model's generation config: {first_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if model.step_seconds:
        reply.tokens_per_second = round(len(model.step_seconds) / sum(model.step_seconds), 2)
