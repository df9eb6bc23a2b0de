"""Arranges a vision model as one method, `forward(pixel_values)`, for any of the tasks on photos."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.records.image_steps import Size
from ptekit.frontend.records.processing.step import Processing, Step
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.inputs.datasets import Kind, read_dataset
from ptekit.frontend.tasks import REACT_NATIVE
from ptekit.frontend.tasks.base.classes import labels_of
from ptekit.frontend.tasks.base.prepared import PreparedTask, Reference, TaskMethod, TestCall
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.images import react_native
from ptekit.frontend.tasks.images.feeding import Feed
from ptekit.frontend.tasks.images.model import ImageModel, load_model, settings_for_other_sizes
from ptekit.frontend.tasks.images.processors import load_processor, processor_record
from ptekit.frontend.tasks.images.sizes import InputSize, SideRange, parse_size


@dataclass(frozen=True)
class Head:
    """What one task takes from a model's outputs."""

    # The model's outputs that the method needs.
    outputs: Sequence[str]
    # What an app does with the method's outputs.
    after: Sequence[Step]
    # For a runner that expects something else than those outputs.
    adapter: react_native.Adapter | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    has_labels: bool = True


# It takes the request, the image processor, and the model's outputs for an example.
HeadFinder = Callable[[TaskRequest, Any, Mapping[str, Any]], Head]


def prepare_image_task(request: TaskRequest, heads: Sequence[str], find_head: HeadFinder) -> PreparedTask:
    """Loads the model with one of transformers' `heads`, and arranges it at the size that suits it."""
    asked = None if request.image_size is None else parse_size(request.image_size)
    if request.context is not None or request.source.given_tokenizer is not None:
        raise UsageError(f"{request.task} has no tokens: leave out the context and the tokenizer")
    photos = _calibration_photos(request)
    model = load_model(request.source, heads)
    processor = load_processor(request.source, request.recorded)
    own = Feed.of_processor(processor, request.source)

    def arranged(size: InputSize, warnings: list[str]) -> PreparedTask:
        feed = own.at(size)
        settings = {} if size.usual == own.size.usual else settings_for_other_sizes(model)
        head = find_head(request, processor, _example_outputs(model, feed, settings))
        module: torch.nn.Module = ImageModel(model, head.outputs, settings)
        if request.runner == REACT_NATIVE:
            module, feed = react_native.adapted(module, head.adapter, feed)
            warnings = [*warnings, react_native.advice(feed)]
        names = head.adapter.names if head.adapter else head.outputs
        recorded = {
            **head.settings,
            "size": size.as_json(),
            "channels": feed.channels,
            "outputs": list(names),
            "processor": processor_record(processor),
        }
        return PreparedTask(
            methods={"forward": _method(module.eval(), feed, names)},
            record=TaskRecord(request.task, settings=recorded),
            calibration=feed.calibration_calls(photos) if photos else request.calibration,
            warnings=[*warnings, *_unrepeatable(feed)],
            preprocessing=feed.preprocessing.as_json(),
            labels=labels_of(model.config) if head.has_labels else None,
            processing=Processing(after=head.after),
        )

    def at_fixed_size(cause: str) -> PreparedTask:
        size = InputSize(own.size.usual)
        return arranged(size, [_stretching(size, f"since it cannot be traced at a dynamic size ({cause})")])

    size = _chosen_size(request, asked, own.size)
    is_stretched = own.size.side_range and not size.side_range
    reason = "as asked" if asked else f"since {request.runner} takes one size"
    prepared = arranged(size, [_stretching(size, reason)] if is_stretched else [])
    may_fall_back = size.side_range and asked is None and request.recorded is None
    return replace(prepared, fallback=at_fixed_size) if may_fall_back else prepared


def _chosen_size(request: TaskRequest, asked: Size | SideRange | None, own: InputSize) -> InputSize:
    if request.recorded:
        return InputSize.from_json(request.recorded.settings["size"])
    if asked is None:
        return InputSize(own.usual) if request.runner == REACT_NATIVE else own
    if not isinstance(asked, SideRange):
        return InputSize(asked)
    if request.runner == REACT_NATIVE:
        raise UsageError(f"{REACT_NATIVE} takes images of one size: give a height and a width, and no range")
    if own.side_range is None:
        raise UsageError(f"the model's processor makes every photo {own}: give a size, and no range")
    return own.within(asked)


def _stretching(size: InputSize, reason: str) -> str:
    return (
        f"the file takes {size} alone, {reason}. Photos are stretched to that, while transformers' pipeline "
        "keeps their proportions: `ptekit verify --on` measures the difference"
    )


def _unrepeatable(feed: Feed) -> list[str]:
    if not feed.preprocessing.refusal:
        return []
    return [
        f"{feed.preprocessing.refusal}: `ptekit run` calls transformers for that, and an app must copy it"
    ]


def _calibration_photos(request: TaskRequest) -> list[Path]:
    """Returns the calibration's photos. There are none if it holds the inputs of calls."""
    paths = request.calibration_files or request.calibration_texts
    if any(isinstance(path, str) and "\n" in path for path in paths):
        raise UsageError(f"{request.task} is calibrated on photos, and not on text")
    return [item.value for item in read_dataset(paths, [Kind.PHOTO]).items] if paths else []


def _noise(channels: int, size: Size) -> torch.Tensor:
    return torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _example_outputs(model: Any, feed: Feed, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    height, width = feed.size.usual
    try:
        return model(pixel_values=_noise(feed.channels, (height, width)), **settings)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise Refusal(f"it fails on an image of {height}x{width} alone ({first_line(error)})") from error


def _method(module: torch.nn.Module, feed: Feed, output_names: Sequence[str]) -> TaskMethod:
    size = feed.size
    sizes = {"given noise": size.usual}
    if size.side_range:
        least, most = size.side_range
        sizes |= {"as wide as it can be": (least, most), "as tall as it can be": (most, least)}
    calls = [TestCall(purpose, (_noise(feed.channels, sides),)) for purpose, sides in sizes.items()]
    return TaskMethod(
        module=module,
        example=calls[0].inputs,
        reference=Reference(module, calls, has_independent_calls=True),
        dynamic_shapes=size.dynamic_shapes(),
        output_names=tuple(output_names),
    )
