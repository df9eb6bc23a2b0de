"""A conversation of several turns, as `ptekit run` holds and reports it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ptekit.exir_ext.channels import stream
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
from ptekit.frontend.tasks.base.session import PromptTooLong, Session, checked_text
from ptekit.frontend.tasks.base.vocabulary import Messages
from ptekit.frontend.tasks.decoders.reply import STOPS, Reply


@dataclass(frozen=True)
class Turn:
    prompt: str
    reply: Reply


@dataclass
class Chat:
    runner: str
    context: int
    turns: list[Turn] = field(default_factory=list)
    # Why the chat ended before the user ended it.
    failure: UsageError | None = None

    @property
    def tokens_used(self) -> int:
        last = self.turns[-1].reply
        return min(last.prompt_tokens + len(last.tokens), self.context)

    def as_dict(self) -> dict[str, Any]:
        turns = [{"prompt": turn.prompt, **turn.reply.as_dict()} for turn in self.turns]
        return {
            "runner": self.runner,
            "turns": turns,
            "tokens_used": self.tokens_used,
            "context": self.context,
        }

    def summary(self) -> str:
        """Returns the lines that are printed after the replies."""
        length = f"{counted(len(self.turns), 'turn')}, {self.tokens_used} of {self.context} tokens"
        lines = [f"ran on          {self.runner}", f"chat            {length}"]
        stops = Counter(turn.reply.stopped_by for turn in self.turns if turn.reply.stopped_by in STOPS)
        lines += [f"stopped         {counted(count, 'turn')} {STOPS[stop]}" for stop, count in stops.items()]
        return "\n".join(lines)


def converse(session: Session, answer: Callable[[Messages], Reply]) -> Reply | Chat:
    """Answers the query's turns, or its one prompt. `answer` replies to the conversation so far.

    It is given the whole conversation each time, since a template may rewrite earlier turns. A file-backed
    model that it keeps between turns feeds the file only from the first token that has changed.
    """
    query = session.query
    messages = [] if query.system is None else [{"role": "system", "content": checked_text(query.system)}]
    if query.turns is None:
        return answer([*messages, {"role": "user", "content": session.prompt}])
    chat = Chat(session.runs_on, session.record.context)
    for number, text in enumerate(query.turns, start=1):
        prompt = session.asking(replace(query, prompt=text)).prompt
        messages.append({"role": "user", "content": prompt})
        try:
            reply = answer(messages)
        except PromptTooLong as error:
            if not chat.turns:
                raise
            chat.failure = _full(session, f"turn {number} would bring the chat to {error.length}")
            break
        stream("\n\n")
        chat.turns.append(Turn(prompt, reply))
        messages.append({"role": "assistant", "content": reply.text})
        if reply.stopped_by == "context":
            chat.failure = _full(session, f"the reply to turn {number} was cut short")
            break
    if not chat.turns:
        raise UsageError(
            f"{session.program} is for {session.record.task}: give it a --prompt, or lines of input"
        )
    return chat


def _full(session: Session, effect: str) -> UsageError:
    return UsageError(
        f"the context of {session.record.context} tokens is full, and {effect}: "
        "start a new chat, or export with a larger --context"
    )
