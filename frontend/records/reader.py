"""The one reader of the records in a program."""

from functools import cached_property
from typing import Any

from ptekit.exir_ext.pte.checks import PlacedCheck, checks_in
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.flatbuffer import Damaged
from ptekit.exir_ext.pte.records import ORIGINS, TRIAL_SHAPES, read_record
from ptekit.frontend.records import origins, preprocessing, quantization, signature, task
from ptekit.frontend.records.contents import Method
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.records.quantization import QuantizationRecord
from ptekit.frontend.records.signature import Signature
from ptekit.frontend.records.task import TaskRecord

# A shape for each input, or None for one that is no tensor.
_Shapes = list[list[int] | None]


class Records:
    """What ptekit stored in a program beside its code, as JSON in named data that the runtime ignores.

    A program from another exporter has no records. One that cannot be parsed raises `Damaged`.
    """

    def __init__(self, file: PteFile) -> None:
        self._file = file

    @cached_property
    def task(self) -> TaskRecord | None:
        return read_record(self._file, task.KEY, "a task", lambda data: TaskRecord(**data))

    @cached_property
    def quantization(self) -> QuantizationRecord | None:
        return read_record(
            self._file, quantization.KEY, "quantization", lambda data: QuantizationRecord(**data)
        )

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        has_steps = preprocessing.STEPS_KEY in self._file.named_data
        key = preprocessing.STEPS_KEY if has_steps else preprocessing.CROP_KEY
        return read_record(self._file, key, "preprocessing", Preprocessing.parse)

    @cached_property
    def labels(self) -> list[str]:
        """The names of the model's classes, if the file has them."""
        labels = read_record(self._file, preprocessing.LABELS_KEY, "labels", lambda data: [*map(str, data)])
        return labels or []

    def signature(self, method: Method) -> Signature:
        """Returns how a method is called. Without a record, it takes its inputs by position."""

        def parse(data: Any) -> Signature | None:
            return Signature.from_json(data[method.name], method) if method.name in data else None

        recorded = read_record(self._file, signature.KEY, "signatures", parse)
        if recorded is None:
            return Signature.positional(method)
        if not recorded.matches(method):
            raise Damaged(f"its record of signatures does not match {method.name}")
        return recorded

    def trial_shapes(self, method: Method) -> list[_Shapes]:
        """Returns the input shapes at which to try a dynamic method."""

        def parse(data: Any) -> list[_Shapes]:
            trials = data.get(method.name, [])
            if any(len(shapes) != len(method.inputs) for shapes in trials):
                raise ValueError("a trial needs a shape for each input")
            return [[None if shape is None else [*map(int, shape)] for shape in shapes] for shapes in trials]

        return read_record(self._file, TRIAL_SHAPES, "dynamic shapes", parse) or []

    def checks(self, method_name: str) -> list[PlacedCheck]:
        """Returns the checks by which a method refuses invalid inputs."""
        return checks_in(self._file, method_name)

    def with_origins(self, methods: list[Method]) -> list[Method]:
        """Returns the methods with the recorded module and source line on each step."""
        annotated = read_record(
            self._file, ORIGINS, "source lines", lambda data: origins.annotate(methods, data)
        )
        return annotated or methods
