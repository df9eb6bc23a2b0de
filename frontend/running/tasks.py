"""Calls a task's methods in the order that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.hubs import library_of
from ptekit.frontend.inspection import inspect
from ptekit.frontend.running.reply import Ask, Embedding, Reply, Writer
from ptekit.frontend.running.text import Vocabulary
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.verification.runner import Loaded, Runner
from ptekit.frontend.verification.subjects import data_file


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

    @property
    def prompt(self) -> str:
        if self.ask.prompt is None or self.ask.recording or self.ask.language:
            raise UsageError(f"{self.program} is for {self.record.task}: give it a --prompt, and no speech")
        try:
            self.ask.prompt.encode()
        except UnicodeEncodeError:
            raise UsageError("the prompt is not valid UTF-8") from None
        return self.ask.prompt

    def check_length(self, tokens: Sequence[int]) -> None:
        if not tokens:
            raise UsageError("the prompt is empty")
        if len(tokens) > self.record.context:
            raise UsageError(
                f"the prompt has {len(tokens)} tokens, and the context of {self.program} is "
                f"{self.record.context}: shorten it, or export with a larger --context"
            )

    def writer(self, prompt_tokens: int = 0, continued: Sequence[int] = ()) -> Writer:
        reply = Reply(self.runner.description, prompt_tokens=prompt_tokens)
        return Writer(reply, self.vocabulary, self.record.stops, continued)


def run_task(program: Path, ask: Ask) -> Reply | Embedding:
    if (record := TaskRecord.stored_in(PteFile.open(program))) is None:
        raise UsageError(f"{program} was not exported with --task, so ptekit cannot tell what to give it")
    if record.task not in _WAYS:
        raise unknown_name("task", record.task, _WAYS)
    library_of("hf")
    found = inspect(program)
    with Runner([delegate.id for method in found.methods for delegate in method.delegates]) as runner:
        return _WAYS[record.task](_Job(program, data_file(found, None), record, runner, ask))


# These import their helpers late, since those need the `models` extra and `ptekit run` does not.


def _chat(job: _Job) -> Reply:
    from ptekit.frontend.running.generating import write_reply
    from ptekit.frontend.running.stand_ins import LanguageModel

    is_raw = job.ask.raw or not job.record.settings["has_chat_template"]
    prompt = job.vocabulary.encode(job.prompt) if is_raw else job.vocabulary.encode_chat(job.prompt)
    job.check_length(prompt)
    writer = job.writer(len(prompt), prompt if is_raw else ())
    write_reply(LanguageModel(job.call, job.record), job.record, job.vocabulary, prompt, job.ask, writer)
    return writer.reply


def _translate(job: _Job) -> Reply:
    from ptekit.frontend.running.generating import write_reply
    from ptekit.frontend.running.stand_ins import EncoderDecoder

    prompt = job.vocabulary.encode(job.prompt)
    job.check_length(prompt)
    writer = job.writer(len(prompt))
    write_reply(EncoderDecoder(job.call, job.record), job.record, job.vocabulary, prompt, job.ask, writer)
    return writer.reply


def _transcribe(job: _Job) -> Reply:
    if job.ask.recording is None or job.ask.prompt is not None:
        raise UsageError(f"{job.program} transcribes speech: give it a recording, and no --prompt")
    if not find_spec("av"):
        raise UsageError("reading a recording needs av: install ptekit with its `models` extra")

    from ptekit.frontend.running.audio import spectrogram
    from ptekit.frontend.running.generating import write_transcript
    from ptekit.frontend.running.stand_ins import Whisper

    features = job.record.settings["features"]
    model = Whisper(job.call, job.record, features["nb_max_frames"])
    writer = job.writer()
    write_transcript(model, job.record, spectrogram(job.ask.recording, features), job.ask, writer)
    return writer.reply


def _embed(job: _Job) -> Embedding:
    tokens, truncated = job.vocabulary.encode_for_embedder(job.prompt)
    job.check_length(tokens)
    vector = job.call("forward", [tokens], [[1] * len(tokens)])[0]
    return Embedding(job.runner.description, vector.tolist(), truncated)


_WAYS: dict[str, Callable[[_Job], Reply | Embedding]] = {
    "text-generation": _chat,
    "text2text-generation": _translate,
    "automatic-speech-recognition": _transcribe,
    "feature-extraction": _embed,
}
