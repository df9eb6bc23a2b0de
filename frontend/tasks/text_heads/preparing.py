"""Arranges a text model with its head as one method, with its reference and its calibration."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.records.processing.step import Processing, Step
from ptekit.frontend.records.processing.text import Tokenize
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.inputs.datasets import is_text_with_passages, split_passages
from ptekit.frontend.sources.models.token_limits import token_limit
from ptekit.frontend.tasks.base.prepared import PreparedTask, Reference, TaskMethod, TestCall
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.text_heads.modules import TextHead
from ptekit.frontend.tasks.text_heads.passages import Passages
from ptekit.frontend.tasks.text_heads.reading import TOKEN_TYPES, gives_types, recorded_step
from ptekit.frontend.tasks.text_heads.windows import Window, windows_of

USUAL_CONTEXT = 512
_EXAMPLE_LENGTH = 7
_MOST_CALIBRATION_CALLS = 256
# No tokenizer's special tokens around a pair of words come near this many.
_PROBE_LENGTH = 16


@dataclass(frozen=True)
class HeadPlan:
    """What one task wants of its model.

    Attributes:
        module: what to trace.
        reference: the same, as the model's own library computes it.
        config: the config of the transformers model in those.
        step: how texts become tokens. The names of the inputs are filled in later.
        passages: the passages that the task takes.
        after: what an app does with the outputs.
        settings: what `run` needs beside the step.
    """

    module: TextHead
    reference: TextHead
    config: Any
    step: Tokenize
    passages: Passages
    after: Sequence[Step]
    labels: Sequence[str] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


def context_of(request: TaskRequest, model: Any, usual: int = USUAL_CONTEXT) -> int:
    """Returns the context that was asked for, or else the usual one within the tokenizer's limit."""
    if request.recorded is None:
        usual = min(usual, request.source.tokenizer.model_max_length)
    return request.context_or(usual, limit=token_limit(model))


def prepare_head(request: TaskRequest, plan: HeadPlan) -> PreparedTask:
    vocabulary = plan.config.get_text_config().vocab_size
    if request.recorded:
        step = recorded_step(request.recorded)
        settings = request.recorded.settings
    else:
        tokenizer = request.source.tokenizer
        has_types = _needs_types(plan, tokenizer, vocabulary)
        step = replace(plan.step, mask="mask", token_types=TOKEN_TYPES if has_types else None)
        settings = {
            **plan.settings,
            "tokenize": asdict(step),
            "truncation_side": step.truncation_side,
            "special_tokens": tokenizer.special_tokens_map,
            "model_input_names": list(tokenizer.model_input_names),
        }
    context = step.max_tokens
    return PreparedTask(
        methods={"forward": _checked_method(plan, step, vocabulary)},
        record=TaskRecord(request.task, context, chunk=context, vocabulary=vocabulary, settings=settings),
        constant_methods={"get_max_seq_len": context},
        calibration=_calibration(request, plan.passages, step, vocabulary),
        labels=plan.labels,
        processing=Processing(before=[step], after=plan.after),
    )


@torch.no_grad()
def _needs_types(plan: HeadPlan, tokenizer: Any, vocabulary: int) -> bool:
    """Says whether the tokenizer gives token types that change the model's answer."""
    if not gives_types(tokenizer):
        return False
    step = replace(
        plan.step, max_tokens=_PROBE_LENGTH, token_types=TOKEN_TYPES, truncation="longest_first", stride=None
    )
    texts = ["one", "two"] if step.pair else ["one"]
    (window,) = windows_of(tokenizer, step, *texts)
    _require_known(window, vocabulary)
    tokens, mask, types = window.inputs(step)
    try:
        with_types = tree_leaves(plan.reference(tokens, mask, types))
    except (IndexError, RuntimeError, TypeError) as error:
        raise Refusal(
            "its tokenizer gives token types that it cannot take: is that another model's?"
        ) from error
    return not all(map(torch.equal, with_types, tree_leaves(plan.reference(tokens, mask))))


def _checked_method(plan: HeadPlan, step: Tokenize, vocabulary: int) -> TaskMethod:
    """Returns the method, once the module has given the library's outputs on some short texts."""

    def call(purpose: str, length: int, padding: int = 0) -> TestCall:
        inputs = _random_inputs(plan.config.get_text_config(), vocabulary, length, padding)
        return TestCall(purpose, inputs if step.token_types else inputs[:2])

    length = min(_EXAMPLE_LENGTH, step.max_tokens)
    calls = [call("given a short text", length), call("padded", length, padding=2)]
    reference = plan.reference.eval()
    if difference := Reference(reference, calls).first_difference(plan.module.eval()):
        raise Refusal(f"traced, its output is {difference}")
    # An encoder-decoder shifts all but the last token, and a delegate has no empty tensors.
    shortest = 2 if plan.config.is_encoder_decoder else 1
    calls += [call("given the fewest tokens", shortest), call("as long as the context", step.max_tokens)]
    example = calls[0].inputs
    return TaskMethod(
        module=plan.module,
        example=example,
        reference=Reference(reference, calls, has_independent_calls=True),
        dynamic_shapes=[{1: Dim.DYNAMIC(min=shortest, max=step.max_tokens)} for _ in example],
        output_names=plan.module.output_names,
    )


def _random_inputs(config: Any, vocabulary: int, length: int, padding: int) -> tuple[torch.Tensor, ...]:
    """Returns seeded tokens, a mask and token types. Some heads look for the end token, or for padding."""
    tokens = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(length + padding))
    end = length - padding
    for name, places in (("eos_token_id", slice(end - 1, end)), ("pad_token_id", slice(end, None))):
        token = getattr(config, name, None)
        if isinstance(token, int) and 0 <= token < vocabulary:
            tokens[:, places] = token
    positions = torch.arange(length)[None]
    mask = positions < end
    return tokens, mask.long(), (mask & (positions > end // 2)).long()


def _calibration(request: TaskRequest, passages: Passages, step: Tokenize, vocabulary: int) -> Any:
    """Returns the inputs of each calibration call. Texts are tokenized, and all else is left as it is."""
    given = request.calibration_texts or request.calibration
    is_text = isinstance(given, list | tuple) and all(
        isinstance(entry, str) or is_text_with_passages(entry) for entry in given
    )
    if not is_text:
        return given
    # The start of a long text is as typical as the whole.
    step = replace(step, truncation=step.truncation or "longest_first")
    windows = _calibration_windows(given, passages, request.source.tokenizer, step)
    calls = []
    for window in islice(windows, _MOST_CALIBRATION_CALLS):
        _require_known(window, vocabulary)
        calls.append(window.inputs(step))
    if not calls:
        raise UsageError("the calibration text is empty")
    return calls


def _calibration_windows(
    given: Sequence[Any], passages: Passages, tokenizer: Any, step: Tokenize
) -> Iterator[Window]:
    lines = (line for entry in given for line in (entry.split("\n") if isinstance(entry, str) else [entry]))
    for number, line in enumerate(lines, start=1):
        if isinstance(line, str) and not line.strip():
            continue
        if isinstance(line, str):
            line = split_passages(line) if step.pair else (line.strip(),)
        try:
            for texts in passages.paired(line[0], line[1:]):
                yield from windows_of(tokenizer, step, *texts)
        except UsageError as error:
            raise UsageError(f"line {number} of the calibration text: {error}") from None


def _require_known(window: Window, vocabulary: int) -> None:
    largest = max(window.ids)
    require(largest < vocabulary, f"its tokenizer gives token {largest}, and it has {vocabulary}")
