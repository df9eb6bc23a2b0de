"""`text-generation`: one method for a prompt's chunks and for tokens, as ExecuTorch's LLM runner wants."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from ptekit.exir_ext.decoder_style import DecoderStyle
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.offload.lazy_tensor import LazyTensor
from ptekit.exir_ext.offload.row_cache import caching_rows
from ptekit.exir_ext.threads import single_threaded_operators
from ptekit.exir_ext.verdict import require
from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.records.processing.calls import Generate
from ptekit.frontend.records.processing.step import Processing, Step
from ptekit.frontend.records.processing.text import ChatTemplate, Detokenize, Tokenize
from ptekit.frontend.records.task import PLACEHOLDER, TaskRecord
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.task_model import TaskModel, position_limit
from ptekit.frontend.sources.models.token_limits import stretches_positions, token_limit
from ptekit.frontend.sources.models.tokenizer import first_tokens
from ptekit.frontend.tasks import RUNNERS
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.decoders.attention import use_attention
from ptekit.frontend.tasks.decoders.causal import CausalDecoder, causal_decoder, runner_metadata
from ptekit.frontend.tasks.decoders.causal_checks import USUAL_CHUNK, random_call
from ptekit.frontend.tasks.decoders.chat import Chat, converse
from ptekit.frontend.tasks.decoders.generation_config import generation_settings, stop_tokens
from ptekit.frontend.tasks.decoders.kl_divergence import KL_DIVERGENCE, MOST_POSITIONS, shared_tokens
from ptekit.frontend.tasks.decoders.reply import Reply, ReplyWriter

_USUAL_CONTEXT = 2048
_CALIBRATION_ROW_LENGTH = 512
_MOST_CALIBRATION_TOKENS = 8192
# `auto` holds out whole rows, so it needs more of them.
_AUTO_ROW_LENGTH = 64
_MOST_AUTO_ROWS = 192


def prepare(request: TaskRequest) -> PreparedTask:
    source = request.source
    _require_causal_model(source)
    is_unlimited = request.context is not None and stretches_positions(source.config)
    context = request.context_or(
        _USUAL_CONTEXT, limit=None if is_unlimited else position_limit(source.config)
    )
    # A missing tokenizer shows before the weights are downloaded.
    tokenizer = source.tokenizer if request.wants_tokenizer else None
    # These schemes replace each weight in turn, as do a checkpoint's own integers. `auto` and `verify` work
    # on all of them at once.
    is_replaced = request.quantize in ("int4", "int8", "fp16") if request.quantize else bool(source.published)
    is_lazy = is_replaced and request.recorded is None
    model = source.model(library_of("hf").AutoModelForCausalLM, is_lazy=is_lazy)
    require(model.get_output_embeddings() is not None, "it has no head that gives logits")
    context = request.context_or(context, limit=None if is_unlimited else token_limit(model))
    if any(isinstance(weight, LazyTensor) for weight in model.parameters()):
        decoder = _decoder_of_lazy_model(model, context, source.dtype, request.decoder_style)
    else:
        decoder = causal_decoder(model, context, source.dtype, request.decoder_style)

    # Attention alone can be calibrated on more tokens at once than a call of the file takes.
    longest_row = context if decoder.method.can_rewind else decoder.chunk
    calibration = request.calibration
    if request.calibration_texts:
        cut = _rows_of_each_line if request.quantize == "auto" else _long_rows
        rows = cut(request.calibration_texts, source.tokenizer, longest_row)
        if sum(map(len, rows)) < 2:
            raise UsageError("the calibration text is empty")
        calibration = [(torch.tensor([row]), torch.tensor([0])) for row in rows]
    is_self_calibrated = calibration is None and request.quantize == "int4"
    if is_self_calibrated:
        # Which inputs of a layer are large hardly depends on the text: random tokens show it as well as any.
        calibration = [random_call(decoder.vocabulary, position=0, count=min(USUAL_CHUNK, longest_row))]

    stops = stop_tokens(model)
    settings: dict[str, Any] = {"generation": generation_settings(model)}
    if tokenizer is not None:
        stops = [token for token in dict.fromkeys([*stops, tokenizer.eos_token_id]) if token is not None]
        settings |= source.chat_settings()
    if not decoder.method.can_rewind:
        settings["can_rewind"] = False
    if decoder.has_rings:
        settings["has_rings"] = True
    if source.dtype != torch.float32:
        settings["dtype"] = dtype_name(source.dtype)
    record = TaskRecord(
        task=request.task,
        context=context,
        chunk=decoder.chunk,
        vocabulary=decoder.vocabulary,
        stops=stops,
        settings=settings,
        is_self_calibrated=is_self_calibrated,
    )
    return PreparedTask(
        methods={"forward": decoder.method},
        record=record,
        constant_methods=runner_metadata(record),
        calibration=calibration,
        warnings=decoder.warnings,
        processing=_processing(record, tokenizer),
    )


def run(session: Session) -> Reply | Chat:
    """Answers each prompt as a user's turn in a chat, or else continues the one prompt."""
    # These import transformers, which `ptekit run` needs for tasks alone.
    from ptekit.frontend.tasks.decoders.file_backed import FileBackedLanguageModel
    from ptekit.frontend.tasks.decoders.generating import write_reply

    model = FileBackedLanguageModel(session.call, session.record)

    def reply_to(prompt: list[int], continued: Sequence[int] = ()) -> Reply:
        session.check_length(prompt)
        writer = ReplyWriter(session, prompt_tokens=len(prompt), continued=continued)
        write_reply(model, session, prompt, writer)
        return writer.reply

    if session.query.raw or not session.record.settings["has_chat_template"]:
        prompt = session.vocabulary.encode(session.prompt)
        return reply_to(prompt, continued=prompt)
    return converse(session, lambda messages: reply_to(session.vocabulary.encode_chat(messages)))


class _Evaluator:
    """Gives the logits after each token of a text, or after tokens that are spread over a long one."""

    def __init__(self, source: TaskModel) -> None:
        _require_causal_model(source)
        self._tokenizer = source.tokenizer
        self._model = source.model(library_of("hf").AutoModelForCausalLM)
        # The other implementations leave out soft-capping.
        use_attention(self._model, "eager")

    def __call__(self, session: Session) -> Outputs:
        from ptekit.frontend.tasks.decoders.file_backed import FileBackedLanguageModel

        tokens = shared_tokens(self._tokenizer, session)
        length = tokens.shape[1]
        positions = torch.linspace(length - 1, 0, min(length, MOST_POSITIONS)).round().long().flip(0)
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            # The logits of a whole context could take a gigabyte.
            expected = self._model(tokens, use_cache=False, logits_to_keep=positions).logits[0]
        else:
            expected = self._model(tokens, use_cache=False).logits[0, positions]
        file = FileBackedLanguageModel(session.call, session.record)
        actual = [file(tokens[:, : position + 1]).logits[0, -1] for position in positions.tolist()]
        return Outputs(expected, torch.stack(actual))


TASK = Task(
    prepare,
    run,
    computes_in_16_bits=True,
    chats=True,
    runners=RUNNERS,
    measure=KL_DIVERGENCE,
    evaluator=_Evaluator,
)


def _decoder_of_lazy_model(
    model: Any, context: int, dtype: torch.dtype, style: DecoderStyle
) -> CausalDecoder:
    """Probes and checks a model whose linear layers have threads of their own.

    PyTorch's threads would spin beside those, so the other operators are kept to one.
    """

    @contextmanager
    def running_lazily() -> Iterator[None]:
        with single_threaded_operators(), caching_rows():
            yield

    with running_lazily():
        decoder = causal_decoder(model, context, dtype, style)
    assert decoder.method.check_decoder
    method = replace(decoder.method, check_decoder=running_lazily()(decoder.method.check_decoder))
    return replace(decoder, method=method)


def _require_causal_model(source: TaskModel) -> None:
    transformers = library_of("hf")
    config = source.config
    require(not config.is_encoder_decoder, "it is an encoder with a decoder")
    # A model that was built from a multimodal config may keep only the config of its text.
    classes = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    is_causal = (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or type(source.given).__name__ in classes
    )
    require(is_causal, "it is no language model")
    # BERT and its kin can be either.
    may_be_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    require(not may_be_encoder or getattr(config, "is_decoder", False), "it is an encoder")


def _processing(record: TaskRecord, tokenizer: Any) -> Processing:
    before: list[Step] = [Tokenize(record.context)]
    if record.settings.get("has_chat_template"):
        template = ChatTemplate(record.settings["special_tokens"], user_turn=_user_turn(tokenizer))
        before = [template, Tokenize(record.context, add_special_tokens=False)]
    inputs = {"tokens": "the next tokens", "position": "the number of tokens before them"}
    generate = Generate(
        "forward",
        record.context,
        record.chunk,
        inputs,
        config=record.generation,
        can_rewind=record.can_rewind,
    )
    return Processing(before, after=[generate, Detokenize()])


def _user_turn(tokenizer: Any) -> str | None:
    """Renders a user's turn around a placeholder. A template may refuse that, or put today's date in it."""
    if "strftime_now" in tokenizer.get_chat_template():
        return None
    with suppress(Exception):
        messages = [{"role": "user", "content": PLACEHOLDER}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return None


def _long_rows(texts: Sequence[str], tokenizer: Any, longest: int) -> list[list[int]]:
    """Cuts the start of the texts into rows of tokens, each of which is a call at position 0."""
    tokens = first_tokens(tokenizer, "\n\n".join(texts), _MOST_CALIBRATION_TOKENS)
    return _cut(tokens, min(_CALIBRATION_ROW_LENGTH, longest))


def _rows_of_each_line(texts: Sequence[str], tokenizer: Any, longest: int) -> list[list[int]]:
    """Cuts the first lines into short rows. Each line starts one, since `verify --on` takes it as a text."""
    lines = (line.strip() for text in texts for line in text.splitlines() if line.strip())
    tokenized = (first_tokens(tokenizer, line, _MOST_CALIBRATION_TOKENS) for line in lines)
    rows = (row for tokens in tokenized for row in _cut(tokens, min(_AUTO_ROW_LENGTH, longest)))
    return list(islice(rows, _MOST_AUTO_ROWS))


def _cut(tokens: list[int], length: int) -> list[list[int]]:
    return [tokens[start : start + length] for start in range(0, len(tokens), length)]
