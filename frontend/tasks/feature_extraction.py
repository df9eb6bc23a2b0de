"""`feature-extraction`: a text's vector, as sentence-transformers computes it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.execution.measures import COSINE, Outputs
from ptekit.frontend.records.processing.step import Processing
from ptekit.frontend.records.processing.text import ChatTemplate, Tokenize
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.task_model import TaskModel, position_limit
from ptekit.frontend.sources.models.tokenizer import load_tokenizer
from ptekit.frontend.tasks import RUNNERS
from ptekit.frontend.tasks.base.prepared import PreparedTask, Reference, TaskMethod, TestCall
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.embedders.embedder import Embedder, Encode, Features, is_static, steps_of
from ptekit.frontend.tasks.embedders.loading import lists_modules, load_sentence_model, sentence_library
from ptekit.frontend.tasks.embedders.tokenizing import embedder_tokens, text_settings, tokens_read

# The default context of a model that states no length.
_USUAL_CONTEXT = 512
# A model that states a length gets that by default, up to this.
_LONGEST_USUAL_CONTEXT = 8192
_EXAMPLE_LENGTH = 7


@dataclass(frozen=True)
class Embedding:
    runner: str
    embedding: list[float]
    # How many tokens the text has beyond those that the model reads.
    truncated_tokens: int = 0

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        numbers = ", ".join(f"{number:.7g}" for number in self.embedding)
        lines = [f"[{numbers}]", f"ran on          {self.runner}"]
        if self.truncated_tokens:
            left_out = counted(self.truncated_tokens, "token")
            lines.append(f"truncated       by {left_out}, as sentence-transformers does")
        return "\n".join(lines)


def prepare(request: TaskRequest) -> PreparedTask:
    source = request.source
    model = load_sentence_model(source, request.wants_tokenizer)
    _give_padding_tokens(model)
    steps, features = steps_of(model)
    first = steps[0]
    require(
        is_static(first) or isinstance(first, sentence_library().base.modules.Transformer),
        f"its module {type(first).__name__} has no tokenizer.json form",
    )
    require("input_ids" in features, "it is no model of text")
    embedder = Embedder(steps, features, model.truncate_dim).eval()
    # The library may have changed the tokenizer, as it does for `do_lower_case`.
    source.tokenizer = _tokenizer_of(first)

    stated_length = None
    settings = {}
    if request.wants_tokenizer:
        load_tokenizer(source.tokenizer, source.label)
        stated_length = tokens_read(
            model, source.tokenizer, max(request.context or 0, _LONGEST_USUAL_CONTEXT)
        )
        settings = text_settings(model, first, source.tokenizer, stated_length)
    default_context = stated_length or _USUAL_CONTEXT
    warnings = []
    if not lists_modules(source):
        default_context = min(default_context, _USUAL_CONTEXT)
        pooling = getattr(steps[-1], "pooling_mode", "own")
        warnings.append(
            f"it has no modules.json, so it gets the default of sentence-transformers: {pooling} pooling, "
            "and no normalization"
        )
    limit = None if is_static(first) else _position_limit(first.model)
    context = request.context_or(default_context, limit=limit)

    table = embedder.model if is_static(first) else first.model.get_input_embeddings()
    vocabulary = table.num_embeddings
    method = _checked_method(embedder, Encode(model, features), features, vocabulary, context)
    calibration = request.calibration
    if request.calibration_texts:
        rows = source.rows_of_lines(request.calibration_texts, context)
        calibration = [(row, torch.ones_like(row)) for row in rows]
    return PreparedTask(
        methods={"forward": method},
        record=TaskRecord(request.task, context, chunk=context, vocabulary=vocabulary, settings=settings),
        constant_methods={"get_max_seq_len": context},
        calibration=calibration,
        warnings=warnings,
        processing=_processing(settings, context) if settings else Processing(),
    )


def run(session: Session) -> Embedding:
    vocabulary = session.vocabulary
    text = session.prompt
    if "messages" in session.record.settings:
        vocabulary.tokenizer.chat_template = vocabulary.chat_template()
    tokens, truncated = embedder_tokens(vocabulary.tokenizer, session.record.settings, text)
    session.check_length(vocabulary.checked(tokens))
    mask = [1] * len(tokens)
    vector = session.call("forward", [tokens], [mask])[0]
    return Embedding(session.runs_on, vector.tolist(), truncated)


class _Evaluator:
    """Gives a text's vector from `SentenceTransformer.encode`, and from the file."""

    def __init__(self, source: TaskModel) -> None:
        self._model = load_sentence_model(source, wants_tokenizer=True)
        _give_padding_tokens(self._model)

    def __call__(self, session: Session) -> Outputs:
        expected = self._model.encode(session.prompt, convert_to_tensor=True, show_progress_bar=False)
        return Outputs(expected, torch.tensor(run(session).embedding))


TASK = Task(prepare, run, runners=RUNNERS, measure=COSINE, evaluator=_Evaluator)


def _processing(settings: dict[str, Any], context: int) -> Processing:
    """States what `embedder_tokens` does. The method's output is the finished vector."""
    model_limit = settings["max_tokens"]
    limit = min(model_limit or context, context)
    tokenize = Tokenize(limit, mask="mask", add_special_tokens=False, split_special_tokens=False)
    if "messages" in settings:
        variables = settings["special_tokens"] | settings["template_options"]
        add_generation_prompt = variables.pop("add_generation_prompt", False)
        template = ChatTemplate(variables, add_generation_prompt, json.loads(settings["messages"]))
        return Processing(before=[template, tokenize])
    tokenize = replace(
        tokenize,
        prefix=settings["prefix"],
        add_special_tokens=settings["add_special_tokens"],
        # Cutting a text shorter than the model does would give another vector.
        truncation="longest_first" if limit == model_limit else None,
        truncation_side=settings["truncation_side"],
    )
    return Processing(before=[tokenize])


def _checked_method(
    embedder: Embedder, encode: Encode, features: Features, vocabulary: int, context: int
) -> TaskMethod:
    """Returns the method, once the embedder has given the library's vectors on some short texts."""
    length = min(features.get("prompt_length", 0) + _EXAMPLE_LENGTH, context)
    short_calls = list(_short_calls(vocabulary, length))
    padded_first = TestCall("padded on the left", _random_inputs(vocabulary, length, padding=-2))
    if difference := Reference(encode, [*short_calls, padded_first]).first_difference(embedder):
        raise Refusal(f"traced, its vector is {difference}")
    longest = TestCall("as long as the context", _random_inputs(vocabulary, context))
    return TaskMethod(
        module=embedder,
        example=short_calls[0].inputs,
        reference=Reference(encode, [*short_calls, longest], has_independent_calls=True),
        max_lengths={0: context, 1: context},
        output_names=("embedding",),
    )


def _give_padding_tokens(model: Any) -> None:
    """Gives each tokenizer a padding token. The library asks for one even where it never uses it."""
    for module in model.modules():
        tokenizer = getattr(module, "tokenizer", None) if hasattr(module, "processor") else None
        if tokenizer is not None and tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)


def _tokenizer_of(step: Any) -> Any:
    if is_static(step):
        return library_of("hf").PreTrainedTokenizerFast(tokenizer_object=step.tokenizer)
    return step.tokenizer


def _position_limit(model: Any) -> int | None:
    """Returns the most tokens that a model takes. RoBERTa's positions start beyond its padding token."""
    limit = position_limit(model.config)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    if not limit or padding_index is None:
        return limit
    return limit - padding_index - 1


def _random_inputs(vocabulary: int, length: int, padding: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns seeded tokens and a mask that hides `padding` of them at the end, or the start if negative."""
    tokens = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(length + padding))
    positions = torch.arange(length)[None]
    return tokens, ((positions >= -padding) & (positions < length - padding)).long()


def _short_calls(vocabulary: int, length: int) -> Iterator[TestCall]:
    yield TestCall("given a short text", _random_inputs(vocabulary, length))
    yield TestCall("padded on the right", _random_inputs(vocabulary, length, padding=2))
    # A model that adds a prompt is never given a text this short.
    if length <= _EXAMPLE_LENGTH:
        yield TestCall("given one token", _random_inputs(vocabulary, 1))
