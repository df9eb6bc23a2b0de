"""What a program holds: its methods, their inputs and steps, its delegates and its weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ptekit.exir_ext.errors import unknown_name
from ptekit.exir_ext.payload_facts import Load, PayloadFacts
from ptekit.exir_ext.pte.checks import PlacedCheck

# `Contents.module_bytes` lists modules down to this depth.
_MOST_MODULE_DEPTH = 16


@dataclass(frozen=True)
class Value:
    """The type of one input or output of a method."""

    # A tensor's dtype, or for any other value, the name of its type.
    type: str
    # The shape of a tensor. For a dynamic one, these are the upper bounds.
    shape: list[int] | None = None
    is_dynamic: bool = False
    device: str | None = None

    @property
    def type_and_shape(self) -> str:
        """The tensor as messages write it, such as `float32[1, 8] at most`."""
        return f"{self.type}{self.shape}{' at most' if self.is_dynamic else ''}"

    def __str__(self) -> str:
        return self.type if self.shape is None else f"{self.type_and_shape} on {self.device}"


@dataclass(frozen=True)
class Delegate:
    id: str
    compile_specs: dict[str, str]
    payload_bytes: int
    # This is None for a backend whose payload ptekit cannot read.
    facts: PayloadFacts | None


@dataclass(frozen=True)
class Step:
    """One call in a method, or inside one of its delegates."""

    name: str
    # Where the step runs: "CPU", "copy", or a delegate's id.
    place: str
    result: str
    # The numbers of the earlier steps whose results it reads.
    reads: list[int]
    live_bytes: int
    # The module's path and the source as `file.py:line`, if the file records them.
    module: str = ""
    source: str = ""
    load: Load | None = None
    # The number of the method's instruction that runs the step, and its id within its delegate.
    instruction: int = -1
    identifier: int | None = None
    # The time that the step took, if it was profiled.
    seconds: float | None = None


@dataclass(frozen=True)
class Method:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    delegates: list[Delegate]
    # The bytes of planned memory on each device.
    planned_bytes: dict[str, int]
    steps: list[Step]
    # The checks by which the method refuses invalid inputs. Their instructions are not among the steps.
    checks: Sequence[PlacedCheck] = ()

    @property
    def cpu_operators(self) -> dict[str, int]:
        return dict(Counter(step.name for step in self.steps if step.place == "CPU").most_common())

    @property
    def allocated_bytes(self) -> int:
        """The bytes allocated for activations, by the runtime and by the delegates that report theirs."""
        in_delegates = sum(delegate.facts.working_bytes for delegate in self.delegates if delegate.facts)
        return sum(self.planned_bytes.values()) + in_delegates


@dataclass(frozen=True)
class ExternalData:
    """The weights that are stored outside the program, which does not record the names of their files."""

    keys: list[str]
    # Each file beside the program that holds some of these weights, with the bytes that they take there.
    files: dict[str, int]
    missing: list[str]
    # Why the file of the program's name cannot be read, if weights are missing and there is such a file.
    damage: str | None = None

    @property
    def problem(self) -> str | None:
        if not self.missing:
            return None
        cause = self.damage or "that file is missing, or from another export"
        return f"no .ptd beside the program has {len(self.missing)} of its {len(self.keys)} weights: {cause}"


@dataclass(frozen=True)
class NamedWeight:
    name: str
    # The dtype of each of the weight's parts, such as integers and scales.
    dtypes: list[str]
    bytes: int


@dataclass(frozen=True)
class Contents:
    file: str
    size_bytes: int
    # The bytes in each section of the file.
    sizes: dict[str, int]
    methods: list[Method]
    external_data: ExternalData
    # The target that the file was checked against, if any, and how its delegates exceed that target.
    target: str | None = None
    misfits: Sequence[str] = ()
    # The weights that delegates name, the largest first. Data that several share is counted for the first.
    weights: Sequence[NamedWeight] = ()

    def method(self, name: str | None = None) -> Method:
        """Returns a method by name. The default is the only one that computes anything, or else `forward`."""
        methods = {method.name: method for method in self.methods}
        computing = [method.name for method in self.methods if method.inputs or method.steps]
        if not name:
            name = computing[0] if len(computing) == 1 else "forward"
        if name not in methods:
            raise unknown_name("method", name, methods)
        return methods[name]

    @property
    def module_bytes(self) -> dict[str, int]:
        """The bytes of weights in each module and its submodules, the largest first."""
        sizes: Counter[str] = Counter()
        for weight in self.weights:
            path = weight.name.split(".")[:-1][:_MOST_MODULE_DEPTH]
            sizes.update({".".join(path[: depth + 1]): weight.bytes for depth in range(len(path))})
        return dict(sizes.most_common())

    @property
    def problems(self) -> list[str]:
        return [*self.delegate_problems, *filter(None, [self.external_data.problem])]

    @property
    def delegate_problems(self) -> list[str]:
        problems = []
        for method in self.methods:
            for number, delegate in enumerate(method.delegates):
                if delegate.facts:
                    where = f"{method.name}, delegate {number} ({delegate.id})"
                    problems += [f"{where}: {problem}" for problem in delegate.facts.problems]
        return problems

    def as_dict(self) -> dict[str, Any]:
        data = asdict(self)
        for entry, method in zip(data["methods"], self.methods, strict=True):
            entry["cpu_operators"] = method.cpu_operators
        return {**data, "module_bytes": self.module_bytes, "problems": self.problems}
