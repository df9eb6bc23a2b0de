"""`text2text-generation`: an encoder of text, and a decoder that answers it, as in translation."""

from dataclasses import replace
from typing import Any

import torch

from ptekit.exir_ext.verdict import require
from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.records.processing.calls import Call, Generate
from ptekit.frontend.records.processing.step import Processing
from ptekit.frontend.records.processing.text import Detokenize, Tokenize
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.task_model import TaskModel, position_limit
from ptekit.frontend.sources.models.transformers_calls import token_ids
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import MethodCall, Task
from ptekit.frontend.tasks.decoders import encoder_decoder
from ptekit.frontend.tasks.decoders.attention import use_attention
from ptekit.frontend.tasks.decoders.generation_config import GREEDY
from ptekit.frontend.tasks.decoders.kl_divergence import KL_DIVERGENCE, MOST_POSITIONS, shared_tokens
from ptekit.frontend.tasks.decoders.reply import Reply, ReplyWriter

_EXAMPLE_LENGTH = 7
# The most tokens of each reply on which `auto` measures the loss.
_MEASURED_STEPS = 8


def prepare(request: TaskRequest) -> PreparedTask:
    source = request.source
    transformers = library_of("hf")
    is_suited = type(source.config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    require(is_suited, "it is no encoder of text with a decoder")
    context = request.context_or(encoder_decoder.USUAL_CONTEXT, limit=position_limit(source.config))
    calibration = request.calibration
    if request.calibration_texts:
        calibration = [(row,) for row in source.rows_of_lines(request.calibration_texts, context)]
    model = encoder_decoder.load_model(request, transformers.AutoModelForSeq2SeqLM)
    example = token_ids(model.config, torch.empty(1, min(_EXAMPLE_LENGTH, context), dtype=torch.int64))
    prepared = encoder_decoder.prepare(
        request.task, model, example, context, settings={}, calibration=calibration
    )
    return replace(prepared, processing=_processing(prepared.record))


def run(session: Session) -> Reply:
    # These import transformers, which `ptekit run` needs for tasks alone.
    from ptekit.frontend.tasks.decoders.file_backed import FileBackedEncoderDecoder
    from ptekit.frontend.tasks.decoders.generating import write_reply

    prompt = session.vocabulary.encode(session.prompt)
    session.check_length(prompt)
    writer = ReplyWriter(session, prompt_tokens=len(prompt))
    write_reply(FileBackedEncoderDecoder(session.call, session.record), session, prompt, writer)
    return writer.reply


class _Evaluator:
    """Gives the logits at each step of the model's own greedy reply, which the file is made to follow."""

    def __init__(self, source: TaskModel) -> None:
        self._tokenizer = source.tokenizer
        self._model = source.model(library_of("hf").AutoModelForSeq2SeqLM)
        # The other implementations leave out soft-capping.
        use_attention(self._model, "eager")

    def __call__(self, session: Session) -> Outputs:
        from ptekit.frontend.tasks.decoders.file_backed import FileBackedEncoderDecoder

        tokens = shared_tokens(self._tokenizer, session)
        steps = min(MOST_POSITIONS, session.record.context)
        mask = torch.ones_like(tokens)
        reply = self._model.generate(tokens, attention_mask=mask, max_new_tokens=steps, **GREEDY)[:, :-1]
        expected = self._model(tokens, decoder_input_ids=reply, use_cache=False).logits
        file = FileBackedEncoderDecoder(session.call, session.record)
        return Outputs(expected, file(reply, input_ids=tokens).logits)


def _start_token(record: TaskRecord) -> int:
    return record.generation.get("decoder_start_token_id", record.generation.get("bos_token_id", 0))


def _processing(record: TaskRecord) -> Processing:
    inputs = {
        "token": "the next token",
        "position": "the number of tokens before it",
        "encoded": "the encoder's whole output at position 0, and later its last row",
        "encoded_position": "0 at position 0, and later the index of that last row",
    }
    start = [_start_token(record)]
    generate = Generate("decoder", record.context, record.chunk, inputs, start, record.generation)
    return Processing(
        before=[Tokenize(record.context, tokens="x")],
        after=[Call("encoder", {"x": "the tokens"}), generate, Detokenize()],
    )


def _reply_logits(
    record: TaskRecord, call: MethodCall, inputs: list[Any], expected: torch.Tensor | None
) -> torch.Tensor:
    """Returns the logits at each step of a greedy reply, which is that of `expected` if it is given."""
    (encoded,) = call("encoder", inputs)
    token = torch.tensor([[_start_token(record)]])
    steps = []
    for position in range(min(_MEASURED_STEPS, record.context)):
        start = encoded.shape[1] - 1 if position else 0
        steps += call("decoder", [token, torch.tensor([position]), encoded[:, start:], torch.tensor([start])])
        token = (steps[-1] if expected is None else expected[position]).argmax().view(1, 1)
        if int(token) in record.stops:
            break
    return torch.cat(steps)


TASK = Task(prepare, run, measure=KL_DIVERGENCE, evaluator=_Evaluator, reply_logits=_reply_logits)
