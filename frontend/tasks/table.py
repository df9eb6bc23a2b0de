"""The tasks, by the names that Hugging Face gives them."""

import torch

from ptekit.exir_ext.channels import Channel
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line, unknown_name
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.tasks import embedding, generation, sequences
from ptekit.frontend.tasks.prepared import Prepared
from ptekit.frontend.tasks.request import TaskRequest
from ptekit.frontend.tracing.eager import model_line

TASKS = {
    "text-generation": generation.prepare,
    "text2text-generation": sequences.prepare_text,
    "automatic-speech-recognition": sequences.prepare_speech,
    "feature-extraction": embedding.prepare,
}
record_prepared: Channel[[Prepared]] = Channel()


def prepare(request: TaskRequest) -> Prepared:
    if request.task not in TASKS:
        raise unknown_name("task", request.task, TASKS)
    if request.source.dtype != torch.float32 and request.task != "text-generation":
        raise UsageError(
            f"{request.task} computes in float32: leave out the dtype, and quantize its weights instead"
        )
    try:
        prepared = TASKS[request.task](request)
        if request.wants_tokenizer and (steps := request.source.saved_tokenizer.replaced_steps):
            prepared.record.settings["tokenizer_steps"] = steps
    except Refusal as refusal:
        raise request.source.unsuited(request.task, str(refusal)) from None
    except PtekitError:
        raise
    except Exception as error:
        cause = f"{first_line(error)}{model_line(error)}"
        raise PtekitError(f"cannot arrange {request.source.label} for {request.task}: {cause}") from error
    record_prepared(prepared)
    return prepared
