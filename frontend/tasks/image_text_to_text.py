"""`image-text-to-text`: a reply about a photo, by the methods that ExecuTorch's `MultimodalRunner` calls."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.records.image_steps import Size
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.task_model import TaskModel, position_limit
from ptekit.frontend.sources.models.tokenizer import NoTokenizer
from ptekit.frontend.tasks import REACT_NATIVE, RUNNERS
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Incomparable, Task
from ptekit.frontend.tasks.base.vocabulary import Messages
from ptekit.frontend.tasks.decoders.attention import use_attention
from ptekit.frontend.tasks.decoders.causal import runner_metadata
from ptekit.frontend.tasks.decoders.chat import Chat, converse
from ptekit.frontend.tasks.decoders.generation_config import GREEDY, generation_settings, stop_tokens
from ptekit.frontend.tasks.decoders.kl_divergence import KL_DIVERGENCE, MOST_POSITIONS
from ptekit.frontend.tasks.decoders.reply import Reply, ReplyWriter
from ptekit.frontend.tasks.images.sizes import SideRange, parse_size
from ptekit.frontend.tasks.vision_language import calibration, layout
from ptekit.frontend.tasks.vision_language.methods import Parts
from ptekit.frontend.tasks.vision_language.prompts import DESCRIBE, Prompt, Prompter, asking
from ptekit.frontend.tasks.vision_language.views import Viewing, find_viewing

_CONTEXT_STEP = 1024
_USUAL_CONTEXT = 2048
# By default, the context has room for this many tokens beside those of the largest photo.
_ROOM_FOR_TEXT = 512


def prepare(request: TaskRequest) -> PreparedTask:
    source = request.source
    image_token = _image_token(source.config)
    if not (request.calibration is None or request.calibration_files):
        raise UsageError(f"{request.task} is calibrated on photos: give a folder of them")
    # A missing processor or image size shows before the weights are downloaded.
    processor = source.use_processor()
    viewing = find_viewing(processor, image_token, _image_size(request))
    wanted = -(-(viewing.most_tokens + _ROOM_FOR_TEXT) // _CONTEXT_STEP) * _CONTEXT_STEP
    context = request.context_or(max(wanted, _USUAL_CONTEXT), limit=position_limit(source.config))
    model = source.model(library_of("hf").AutoModelForImageTextToText)
    # react-native-executorch passes no bytes.
    pixel_dtype = torch.float32 if request.runner == REACT_NATIVE else torch.uint8
    parts = Parts(model, viewing, context, pixel_dtype)

    record = TaskRecord(
        task=request.task,
        context=context,
        chunk=parts.checks.chunk,
        vocabulary=parts.checks.vocabulary,
        stops=stop_tokens(model) or [token for token in [source.tokenizer.eos_token_id] if token is not None],
        settings={
            "generation": generation_settings(model),
            **source.chat_settings(),
            **viewing.prompter.settings(),
            "can_rewind": parts.decoder.can_rewind,
            "pixel_dtype": dtype_name(pixel_dtype),
            "tokens_around_image": calibration.tokens_around_image(viewing.whole_photo),
        },
        is_self_calibrated=request.calibration is None and request.quantize == "int4",
    )
    return PreparedTask(
        methods=parts.methods(),
        record=record,
        constant_methods=runner_metadata(record),
        calibration=_calibration(request, parts, record),
        warnings=_warnings(viewing, parts, context),
        preprocessing=layout.photo_preprocessing(viewing).as_json(),
        processing=layout.processing(viewing, record),
    )


def run(session: Session) -> Reply | Chat:
    """Answers each prompt about the photo. With no prompt, it describes the photo."""
    # These import transformers, which `ptekit run` needs for tasks alone.
    from ptekit.frontend.tasks.decoders.generating import write_reply
    from ptekit.frontend.tasks.vision_language.file_backed import FileBackedVisionLanguageModel

    query = session.query
    if query.photo and query.prompt is None and query.turns is None:
        session.query = replace(query, prompt=DESCRIBE)
    prompter = Prompter.recorded(session.vocabulary, session.record)
    photo = prompter.read(query.photo) if query.photo else None
    model = FileBackedVisionLanguageModel(session.call, session.record, Prompt([]))

    def answer(messages: Messages) -> Reply:
        model.prompt = prompter.prompt(messages, photo, raw=query.raw)
        tokens = model.prompt.tokens
        session.check_length(tokens)
        session.vocabulary.checked([token for token in tokens if token != prompter.view.token])
        writer = ReplyWriter(session, prompt_tokens=len(tokens))
        write_reply(model, session, tokens, writer)
        return writer.reply

    return converse(session, answer)


class _Evaluator:
    """Gives the logits at each step of the model's own description of a photo."""

    def __init__(self, source: TaskModel) -> None:
        _image_token(source.config)
        self._processor = None
        # If the model was given its processor at export, the file's copy is the only one at hand.
        with suppress(NoTokenizer):
            self._processor = source.use_processor()
        self._model = source.model(library_of("hf").AutoModelForImageTextToText)
        # The other implementations leave out soft-capping.
        use_attention(self._model.get_decoder(), "eager")

    def __call__(self, session: Session) -> Outputs:
        from ptekit.frontend.tasks.vision_language.file_backed import FileBackedVisionLanguageModel

        assert session.query.photo
        files = Prompter.recorded(session.vocabulary, session.record)
        photo = files.read(session.query.photo)
        prompt = files.prompt(asking(DESCRIBE), photo)
        inputs = replace(files, processor=self._processor or files.processor).inputs(asking(DESCRIBE), photo)
        length = len(prompt.tokens)
        if inputs["input_ids"][0].tolist() != prompt.tokens:
            raise Incomparable("the file's processor gives other tokens than the model's")
        steps = min(MOST_POSITIONS, session.record.context - length + 1)
        settings = GREEDY | {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": steps}
        reply = self._model.generate(**inputs, **settings)
        file = FileBackedVisionLanguageModel(session.call, session.record, prompt)
        actual = [file(reply.sequences[:, : length + step]).logits[0] for step in range(len(reply.logits))]
        return Outputs(torch.cat(reply.logits), torch.cat(actual))


TASK = Task(
    prepare,
    run,
    takes=Kind.PHOTO,
    chats=True,
    has_image_size=True,
    runners=RUNNERS,
    measure=KL_DIVERGENCE,
    evaluator=_Evaluator,
    reply_logits=calibration.reply_logits,
)


def _image_token(config: Any) -> int:
    """Returns the token that stands for an image's features, or refuses a model that has none."""
    mapping = library_of("hf").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    require(type(config) in mapping, "it is no model of images with text")
    require(not config.is_encoder_decoder, "it is an encoder with a decoder, and the runner has one decoder")
    token = getattr(config, "image_token_id", None)
    if token is None:
        raise Refusal("it has no token that stands for an image in a prompt")
    return token


def _image_size(request: TaskRequest) -> Size | None:
    if request.recorded:
        recorded = request.recorded.settings
        return (recorded["view"]["height"], recorded["view"]["width"]) if recorded["stretches"] else None
    size = None if request.image_size is None else parse_size(request.image_size)
    if isinstance(size, SideRange):
        raise UsageError(f"{request.task} takes one image size, such as 448x448, and no range")
    return size


def _calibration(request: TaskRequest, parts: Parts, record: TaskRecord) -> list[calibration.Call] | None:
    if record.is_self_calibrated:
        return list(calibration.calls_without_data(parts, record.context))
    if request.calibration is None:
        return None
    images = calibration.images_of(request.calibration_files, parts.viewing.prompter)
    if request.quantize == "auto":
        # `reply_logits` goes on from each image to the other methods.
        return [(image,) for image in images]
    return list(calibration.calls_with_replies(images, parts, record.context))


def _warnings(viewing: Viewing, parts: Parts, context: int) -> list[str]:
    warnings = []
    if viewing.most_tiles > 1:
        height, width = viewing.prompter.view.size
        warnings.append(
            f"the processor cuts a photo into as many as {viewing.most_tiles} tiles, and `ptekit run` gives "
            "the model each. For one image of a photo, as the manifest has it, "
            f"give --image-size {height}x{width}"
        )
    if viewing.most_tokens > context:
        warnings.append(f"a large photo takes {viewing.most_tokens} tokens, and the context is {context}")
    if parts.columns.looks_ahead:
        warnings.append(
            "each token reads the whole context, and copies the cache on the GPU: "
            "its attention goes both ways over an image"
        )
    return warnings
