"""Loads a text model with the head that a task needs, and refuses one that was trained for another."""

from typing import Any

from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.sources.models.hubs import classes_with_head, library_of
from ptekit.frontend.sources.models.task_model import TaskModel

# The ends of transformers' class names.
SEQUENCE_CLASSIFICATION = "ForSequenceClassification"
TOKEN_CLASSIFICATION = "ForTokenClassification"
QUESTION_ANSWERING = "ForQuestionAnswering"
# The weights of these heads can have the same names and shapes, so that one would load as another.
_PURPOSES = {
    SEQUENCE_CLASSIFICATION: "text-classification or text-ranking",
    TOKEN_CLASSIFICATION: "token-classification",
    QUESTION_ANSWERING: "question-answering",
    "ForMultipleChoice": "multiple choice",
}


def load_with_head(source: TaskModel, head: str) -> Any:
    """Returns a float32 model that the caller may change. A checkpoint must have the head's weights."""
    require_head(source, head)
    model = source.model(getattr(library_of("hf"), f"AutoModel{head}"))
    model.config.use_cache = False
    return model


def require_head(source: TaskModel, head: str) -> None:
    """Refuses a model that says that it has another head, or that transformers has no such head for."""
    config = source.config
    if source.is_named:
        names = config.architectures if source.pretrained and config.architectures else []
    else:
        names = [ancestor.__name__ for ancestor in type(source.given).__mro__]
    if any(head in name for name in names):
        return
    for other, purpose in _PURPOSES.items():
        if any(other in name for name in names):
            raise Refusal(f"it is a {names[0]}, which is for {purpose}")
    if not source.is_named:
        raise Refusal(f"it is a {names[0]}, which has no head for this: load it with AutoModel{head}")
    classes = classes_with_head(head.removeprefix("For"))
    require(type(config) in classes, f"transformers has no AutoModel{head} for it")
