"""A task's program while `ptekit run` uses it, with what the user asked of it."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, Self

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.execution.data_files import data_file
from ptekit.frontend.execution.runner import Loaded, Runner
from ptekit.frontend.inspection import inspect
from ptekit.frontend.records.reader import Records
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.tasks.base.vocabulary import Vocabulary


@dataclass(frozen=True)
class Query:
    """The flags and the input of `ptekit run` that are for a task."""

    prompt: str | None = None
    recording: Path | None = None
    raw: bool = False
    max_tokens: int | None = None
    temperature: float = 0.0
    language: str | None = None
    photo: Path | None = None
    # The texts that go with the prompt, such as a question's context or the documents to rank.
    passages: Sequence[str] = ()
    # Where to draw the answer.
    picture: Path | None = None
    # The score that an object must exceed, in place of the pipeline's.
    threshold: float | None = None
    # The user's turns in a chat, in place of the prompt. Each may be read only after the last is answered.
    turns: Iterable[str] | None = None
    # A chat's system message, in place of the template's own.
    system: str | None = None


class PromptTooLong(UsageError):
    def __init__(self, length: int, program: Path, context: int) -> None:
        super().__init__(
            f"the prompt has {length} tokens, and the context of {program} is {context}: "
            "shorten it, or export with a larger --context"
        )
        self.length = length


def checked_text(text: str) -> str:
    """Returns a text from the user, or refuses one with bytes that could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not valid UTF-8") from None
    return text


class Answer(Protocol):
    """What a task's `run` returns, for the command to print."""

    def as_dict(self) -> dict[str, Any]: ...

    def summary(self) -> str: ...


class Session:
    """Calls the methods of one program, which keep their state until the session is closed.

    If `loaded` is given, the calls go to it, and the session starts no runtime. `data` is the program's
    `.ptd` file, if that is not beside it.
    """

    def __init__(
        self,
        program: Path,
        record: TaskRecord,
        query: Query,
        loaded: Loaded | None = None,
        *,
        data: Path | None = None,
    ) -> None:
        # This fails early and clearly if the `models` extra is missing.
        library_of("hf")
        self.program = program
        self.record = record
        self.query = query
        self.loaded = loaded
        self._read_vocabulary = cache(partial(Vocabulary, program, record))
        contents = inspect(program)
        self._data = None if loaded else data_file(contents, data)
        self._runner = Runner.of(contents.methods)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close()

    def asking(self, query: Query, loaded: Loaded | None = None) -> Self:
        """Returns a session for another query. Its calls go to `loaded`, or else where this one's do."""
        other = copy.copy(self)
        other.query = query
        other.loaded = loaded or self._load()
        return other

    @property
    def runs_on(self) -> str:
        """The runtime, or the interpreter that takes its place."""
        return self._runner.description

    @property
    def vocabulary(self) -> Vocabulary:
        return self._read_vocabulary()

    @property
    def labels(self) -> list[str]:
        """The names of the model's classes, if the file has them."""
        return Records(PteFile.open(self.program)).labels

    @property
    def prompt(self) -> str:
        """The user's text. Reading it refuses a query that is for speech."""
        prompt = self.query.prompt
        if prompt is None or self.query.recording or self.query.language:
            raise UsageError(f"{self.program} is for {self.record.task}: give it a --prompt, and no speech")
        return checked_text(prompt)

    def check_length(self, tokens: Sequence[int]) -> None:
        """Refuses a prompt that is empty, or longer than the program's context."""
        if not tokens:
            raise UsageError("the prompt is empty")
        if len(tokens) > self.record.context:
            raise PromptTooLong(len(tokens), self.program, self.record.context)

    def call(self, method: str, *inputs: Any) -> torch.Tensor:
        """Calls a method on tensors or nested lists, and returns its first output."""
        return self.outputs(method, *inputs)[0]

    def outputs(self, method: str, *inputs: Any) -> Sequence[torch.Tensor]:
        """Calls a method on tensors or nested lists, and returns all its outputs."""
        return self._load()(method, [torch.as_tensor(value) for value in inputs])

    def _load(self) -> Loaded:
        if self.loaded is None:
            announce(f"running {self.program}")
            self.loaded = self._runner.keep(self.program, self._data)
        return self.loaded
