"""Prepares the user's data to be run through a method with no task, and through its model."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.eager.running import state_restored
from ptekit.frontend.execution.arguments import checked_inputs
from ptekit.frontend.execution.detections import DETECTION_AGREEMENT, are_detections
from ptekit.frontend.execution.measures import COSINE, TOP_1_AGREEMENT, Outputs
from ptekit.frontend.execution.runner import Runner
from ptekit.frontend.records.contents import Value
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.records.reader import Records
from ptekit.frontend.sources.inputs.datasets import Item, Kind, read_dataset
from ptekit.frontend.sources.inputs.images import is_image, read_image
from ptekit.frontend.sources.inputs.stacks import array_calls, as_tensors
from ptekit.frontend.sources.models.conventions import Conventions, Preprocessor, are_logits
from ptekit.frontend.verification.accuracy import Case, Evaluation, blaming
from ptekit.frontend.verification.methods import MethodUnderTest


class _Tensors(NamedTuple):
    """The tensor inputs of one call. They differ where the library and the file each prepare a photo."""

    for_model: list[torch.Tensor]
    for_file: list[torch.Tensor]


def model_evaluation(
    tested: MethodUnderTest, conventions: Conventions, on: Any, runner: Runner, notes: list[str]
) -> Evaluation:
    """Reads the data. The cases keep the model's state from one to the next, as the file does."""
    reader = _Reader(tested, conventions, notes)
    dataset = read_dataset(on, reader.kinds)
    labels = Records(tested.file).labels
    with state_restored(tested.model.module):
        example_outputs = tested.model.call(tested.example).outputs
    is_classifier = are_logits(example_outputs, conventions, labels)
    if not is_classifier and any(
        torch.is_tensor(output) and output.numel() == 1 for output in example_outputs
    ):
        notes.append("an output is a single number, whose cosine shows only its sign")
    loaded = cache(partial(runner.keep, tested.path, tested.data))
    structure = tree_flatten(tested.example)[1]

    def run(read: Callable[[], _Tensors]) -> Outputs:
        tensors = read()
        inputs = reader.checked(tensors.for_file)
        expected = tested.model.call(tree_unflatten(reader.leaves(tensors.for_model), structure)).outputs
        # A program returns the inputs that it mutates, ahead of its results.
        actual = loaded()(tested.name, inputs)[-len(expected) :]
        return Outputs(expected[0], actual[0]) if is_classifier else Outputs(expected, actual)

    cases = []
    for item in dataset.items:
        for name, read in reader.calls_in(item):
            if item.kind is Kind.TEXT:
                # Texts are quick to prepare, so one that is too long shows before the long wait.
                with blaming(name):
                    reader.checked(read().for_file)
            cases.append(Case(name, partial(run, read), text=item.value if item.kind is Kind.TEXT else None))
    measure = TOP_1_AGREEMENT if is_classifier else COSINE
    if are_detections(example_outputs):
        measure = DETECTION_AGREEMENT
    return Evaluation(measure, cases, dataset, labels)


class _Reader:
    """Turns the items of a data set into one method's inputs, and notes how it prepared them."""

    def __init__(self, tested: MethodUnderTest, conventions: Conventions, notes: list[str]) -> None:
        records = Records(tested.file)
        self.signature = records.signature(tested.method)
        self._tested = tested
        self._conventions = conventions
        self._notes = notes
        self._recorded = records.preprocessing
        named = zip(self.signature.input_names, tested.method.inputs, strict=True)
        self._inputs = {name: value for name, value in named if value.shape is not None}
        if not self._inputs:
            raise UsageError(f"{tested.name} takes no tensor, so there is nothing to give the data to")
        self._main = next(iter(self._inputs.values()))

    @property
    def kinds(self) -> list[Kind]:
        if self._conventions.kind in (Kind.TEXT, Kind.RECORDING):
            return [self._conventions.kind, Kind.ARRAYS]
        return [Kind.PHOTO, Kind.ARRAYS] if is_image(self._main) else [Kind.ARRAYS]

    def calls_in(self, item: Item) -> list[tuple[str, Callable[[], _Tensors]]]:
        """Returns the name of each call in an item, with a function that reads its tensors."""
        if item.kind is Kind.ARRAYS:
            calls = array_calls(item, self._tested.method, self._inputs)
            return [(name, partial(self._from_arrays, arrays)) for name, arrays in calls]
        read = self._from_photo if item.kind is Kind.PHOTO else self._from_library
        return [(item.name, partial(read, item.value))]

    def leaves(self, tensors: list[torch.Tensor]) -> list[Any]:
        """Returns all the inputs of a call. One that is no tensor has the example's value."""
        remaining = iter(tensors)
        examples = zip(tree_flatten(self._tested.example)[0], self._tested.method.inputs, strict=True)
        return [example if value.shape is None else next(remaining) for example, value in examples]

    def checked(self, tensors: list[torch.Tensor]) -> list[Any]:
        return checked_inputs(self.signature, self.leaves(tensors), self._tested.method)

    def _from_arrays(self, arrays: list[Any]) -> _Tensors:
        tensors = as_tensors(arrays, self._inputs)
        return _Tensors(tensors, tensors)

    def _from_photo(self, path: Path) -> _Tensors:
        """Prepares a photo for the model as its library does, and for the file as `ptekit run` does."""
        library = self._photo_preprocessor
        if len(self._inputs) > 1:
            if library:
                return self._from_library(path)
            raise UsageError(
                f"a photo is one input, and the file takes {', '.join(self._inputs)}: give a .npz"
            )
        own = self._fitted(library, path) if library else None
        is_recorded = self._recorded is not None and not self._recorded.refusal
        if library and own and not is_recorded and self._fits(own):
            self._note(f"both got the photos as {library.name} prepares them")
            return _Tensors(own, own)

        recorded = [read_image(path, self._recorded or Preprocessing(), self._main)]
        if library and own and own[0].shape == recorded[0].shape:
            self._note(
                f"photos were prepared by {library.name} for the model, and by its record for the file"
            )
            return _Tensors(own, recorded)
        if library:
            self._note(f"{library.name} gives another size than the file takes")
        if is_recorded:
            self._note("both got the photos as the file's record prepares them")
        elif self._main.type != "uint8":
            self._note(
                "the file has no preprocessing, so photos were stretched to fit, with pixels from 0 to 1"
            )
        return _Tensors(recorded, recorded)

    def _fits(self, tensors: list[torch.Tensor]) -> bool:
        try:
            self.checked(tensors)
        except UsageError:
            return False
        return True

    def _from_library(self, value: str | Path) -> _Tensors:
        tensors = self._fitted(self._preprocessor, value)
        self._note(f"both got the inputs as {self._preprocessor.name} prepares them")
        return _Tensors(tensors, tensors)

    @cached_property
    def _preprocessor(self) -> Preprocessor:
        assert self._conventions.load_preprocessor
        channels = (self._main.shape or [])[-3] if is_image(self._main) else 0
        return self._conventions.load_preprocessor(channels)

    @cached_property
    def _photo_preprocessor(self) -> Preprocessor | None:
        """The library's preprocessor of photos, if it has one that gives what the file takes."""
        if self._conventions.kind is not Kind.PHOTO or self._main.type == "uint8":
            return None
        try:
            return self._preprocessor
        except UsageError:
            return None

    def _fitted(self, preprocessor: Preprocessor, value: str | Path) -> list[torch.Tensor]:
        """Returns the library's tensors in the method's order, dtypes and fixed sizes."""
        prepared = self._in_order(preprocessor.prepare(value), preprocessor.name)
        tensors = []
        for position, (tensor, declared) in enumerate(zip(prepared, self._inputs.values(), strict=True)):
            tensor = self._padded(tensor, declared, preprocessor.padding if position == 0 else 0)
            shape = declared.shape or []
            if tensor.dim() == len(shape) + 1:
                tensor = tensor[0]
            elif not self._is_dynamic(declared, axis=0):
                tensor = tensor.expand(*shape[:1], *tensor.shape[1:])
            tensors.append(tensor.to(getattr(torch, declared.type)).contiguous())
        return tensors

    def _in_order(self, prepared: Mapping[str, torch.Tensor], preparer: str) -> list[torch.Tensor]:
        if self._inputs.keys() <= prepared.keys():
            return [prepared[name] for name in self._inputs]
        if len(self._inputs) == 1:
            return [next(iter(prepared.values()))]
        raise UsageError(
            f"{preparer} gives {', '.join(prepared)}, and the file takes {', '.join(self._inputs)}: "
            "export it with --task, or give a .npz"
        )

    def _padded(self, tensor: torch.Tensor, declared: Value, fill: int) -> torch.Tensor:
        """Pads a sequence of tokens or samples that is shorter than the input's fixed length."""
        shape = declared.shape or []
        if not (tensor.dim() == len(shape) == 2) or self._is_dynamic(declared, axis=1):
            return tensor
        if tensor.shape[1] >= shape[1]:
            return tensor
        self._note(f"short inputs were padded to the file's length of {shape[1]}, for the model too")
        return torch.nn.functional.pad(tensor, (0, shape[1] - tensor.shape[1]), value=fill)

    def _is_dynamic(self, declared: Value, axis: int) -> bool:
        if self.signature.ranges is None:
            return declared.is_dynamic
        inputs = self._tested.method.inputs
        return any(
            inputs[each.input] is declared and each.axis == axis for each in self.signature.dynamic_axes
        )

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)
