"""Calls a task's methods in the order that it needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.inspection import inspect
from ptekit.frontend.running.reply import Embedding, Reply, Writer
from ptekit.frontend.running.text import Vocabulary
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.verification.runner import Loaded, Runner
from ptekit.frontend.verification.subjects import data_file


@dataclass(frozen=True)
class Ask:
    prompt: str | None = None
    recording: Path | None = None
    raw: bool = False
    max_tokens: int | None = None
    temperature: float = 0.0
    language: str | None = None


@dataclass
class _Job:
    program: Path
    data: Path | None
    record: TaskRecord
    runner: Runner
    ask: Ask

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.program, self.record)

    @cached_property
    def _loaded(self) -> Loaded:
        announce(f"running {self.program}")
        return self.runner.keep(self.program, self.data)

    def call(self, method: str, *inputs: Any) -> torch.Tensor:
        return self._loaded(method, [torch.as_tensor(x) for x in inputs])[0]

    def prompt(self, encode: Callable[[str], list[int]]) -> list[int]:
        if self.ask.prompt is None or self.ask.recording or self.ask.language:
            raise UsageError(f"{self.program} is for {self.record.task}: give it a --prompt, and no speech")
        if not (tokens := encode(self.ask.prompt)):
            raise UsageError("the prompt is empty")
        if len(tokens) > self.record.context:
            raise UsageError(
                f"the prompt has {len(tokens)} tokens, and the context of {self.program} is "
                f"{self.record.context}: shorten it, or export with a larger --context"
            )
        return tokens

    def writer(self, prompt_tokens: int = 0) -> Writer:
        reply = Reply(self.runner.description, prompt_tokens=prompt_tokens)
        return Writer(reply, self.vocabulary, self.record.stops, self.ask.max_tokens, self.ask.temperature)


def run_task(program: Path, ask: Ask) -> Reply | Embedding:
    if (record := TaskRecord.stored_in(PteFile.open(program))) is None:
        raise UsageError(f"{program} was not exported with --task, so ptekit cannot tell what to give it")
    if record.task not in _WAYS:
        raise unknown_name("task", record.task, _WAYS)
    found = inspect(program)
    with Runner([delegate.id for method in found.methods for delegate in method.delegates]) as runner:
        return _WAYS[record.task](_Job(program, data_file(found, None), record, runner, ask))


def _chat(job: _Job) -> Reply:
    is_raw = job.ask.raw or not job.record.settings["has_chat_template"]
    prompt, position = job.prompt(job.vocabulary.encode if is_raw else job.vocabulary.encode_chat), 0

    def advance(*tokens: int) -> torch.Tensor:
        nonlocal position
        position += len(tokens)
        return job.call("forward", [tokens], [position - len(tokens)])[0]

    for start in range(0, len(prompt), job.record.chunk):
        logits = advance(*prompt[start : start + job.record.chunk])
    writer = job.writer(len(prompt))
    writer.continue_from(logits, advance, job.record.context - position, prompt if is_raw else ())
    return writer.reply


class _Decoding:
    """Of one output of an encoder, which the decoder is given whole only once."""

    def __init__(self, job: _Job, encoded: torch.Tensor) -> None:
        self._job, self._encoded, self._position = job, encoded, 0

    def feed(self, token: int) -> torch.Tensor:
        start = self._encoded.shape[1] - 1 if self._position else 0
        logits = self._job.call(
            "decoder", [[token]], [self._position], self._encoded[:, start:].clone(), [start]
        )
        self._position += 1
        return logits[0]

    def write(self, writer: Writer, logits: torch.Tensor) -> None:
        """Some tokens may never come, and some not first."""
        settings = self._job.record.settings
        never, not_first = (settings[name] or [] for name in ("suppress_tokens", "begin_suppress_tokens"))
        room = self._job.record.context - self._position
        writer.continue_from(
            _without(logits, never + not_first), lambda token: _without(self.feed(token), never), room
        )


def _without(logits: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
    known = [token for token in tokens if token < len(logits)]
    return logits.index_fill(0, torch.tensor(known, dtype=torch.int64), -math.inf)


def _translate(job: _Job) -> Reply:
    prompt, settings = job.prompt(job.vocabulary.encode), job.record.settings
    decoding, writer = _Decoding(job, job.call("encoder", [prompt])), job.writer(len(prompt))
    logits = decoding.feed(settings["decoder_start_token_id"])
    if (forced := settings["forced_bos_token_id"]) is not None:
        logits = decoding.feed(forced)
    decoding.write(writer, logits)
    return writer.reply


def _transcribe(job: _Job) -> Reply:
    from ptekit.frontend.running.audio import spectrograms

    ask, settings, writer = job.ask, job.record.settings, job.writer()
    if ask.recording is None or ask.prompt is not None:
        raise UsageError(f"{job.program} transcribes speech: give it a WAV file, and no --prompt")
    languages = {name.strip("<|>"): token for name, token in (settings["lang_to_id"] or {}).items()}
    if ask.language and ask.language not in (languages or ["en"]):
        raise unknown_name("language", ask.language, languages or ["en"])
    language = languages.get(ask.language)
    for spectrogram in spectrograms(ask.recording, settings["features"]):
        decoding = _Decoding(job, job.call("encoder", spectrogram))
        logits = decoding.feed(settings["decoder_start_token_id"])
        language = language or max(languages.values(), key=lambda token: float(logits[token]), default=None)
        orders = (
            language,
            (settings["task_to_id"] or {}).get("transcribe"),
            settings["no_timestamps_token_id"],
        )
        for token in filter(None, orders):
            logits = decoding.feed(token)
        decoding.write(writer, logits)
        if writer.reply.stopped_by == "max-tokens":
            break
    return writer.reply


def _embed(job: _Job) -> Embedding:
    def encode(text: str) -> list[int]:
        text = job.record.settings["prefix"] + text
        return job.vocabulary.encode(text.lower() if job.record.settings["lower_case"] else text)

    tokens = job.prompt(encode)
    return Embedding(job.runner.description, job.call("forward", [tokens], [[1] * len(tokens)])[0].tolist())


_WAYS: dict[str, Callable[[_Job], Reply | Embedding]] = {
    "text-generation": _chat,
    "text2text-generation": _translate,
    "automatic-speech-recognition": _transcribe,
    "feature-extraction": _embed,
}
