"""What a program holds: its methods, their inputs and steps, its delegates and its weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ptekit.exir_ext.errors import unknown_name
from ptekit.exir_ext.payload_facts import Load, PayloadFacts
from ptekit.exir_ext.pte.checks import PlacedCheck

# Of the modules whose bytes are added up.
_DEEPEST = 16


@dataclass(frozen=True)
class Value:
    # A tensor's dtype, or else what the value is.
    type: str
    # For a dynamic tensor, its upper bounds.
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
    # None for a backend that ptekit cannot read.
    facts: PayloadFacts | None


@dataclass(frozen=True)
class Step:
    """A call of the method, or one inside a delegate."""

    name: str
    # CPU, copy, or a delegate's id.
    place: str
    result: str
    # The earlier steps whose results it reads.
    reads: list[int]
    live_bytes: int
    # If the file records them. A source is `file.py:line`.
    module: str = ""
    source: str = ""
    load: Load | None = None
    # Which of the method's instructions it is, or is in, and what its delegate calls it.
    instruction: int = -1
    identifier: int | None = None
    # From a profile.
    seconds: float | None = None


@dataclass(frozen=True)
class Method:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    delegates: list[Delegate]
    # By device.
    planned_bytes: dict[str, int]
    steps: list[Step]
    # Those by which it refuses invalid inputs. Their instructions are not among the steps.
    checks: Sequence[PlacedCheck] = ()

    @property
    def cpu_operators(self) -> dict[str, int]:
        return dict(Counter(step.name for step in self.steps if step.place == "CPU").most_common())

    @property
    def allocated_bytes(self) -> int:
        """For activations, by the runtime and by the delegates that tell."""
        return sum(self.planned_bytes.values()) + sum(
            each.facts.working_bytes for each in self.delegates if each.facts
        )


@dataclass(frozen=True)
class ExternalData:
    """Blobs that are not in the program. It does not record the names of their files."""

    keys: list[str]
    # The files beside the program that hold some of them, and how many bytes of those.
    files: dict[str, int]
    missing: list[str]


@dataclass(frozen=True)
class NamedWeight:
    name: str
    # Of its parts, such as integers and scales.
    dtypes: list[str]
    bytes: int


@dataclass(frozen=True)
class Contents:
    file: str
    size_bytes: int
    # Where the file's bytes go.
    sizes: dict[str, int]
    methods: list[Method]
    external_data: ExternalData
    # If one was asked about, and where the delegates are beyond it.
    target: str | None = None
    misfits: Sequence[str] = ()
    # Those that delegates name, the largest first. What several share is counted for the first.
    weights: Sequence[NamedWeight] = ()

    def method(self, name: str | None = None) -> Method:
        """By default `forward`, or the only one that computes anything."""
        methods = {method.name: method for method in self.methods}
        computing = [method.name for method in self.methods if method.inputs or method.steps]
        if (name := name or (computing[0] if len(computing) == 1 else "forward")) not in methods:
            raise unknown_name("method", name, methods)
        return methods[name]

    @property
    def module_bytes(self) -> dict[str, int]:
        """Of the weights in each module, and in those inside it."""
        sizes: Counter[str] = Counter()
        for weight in self.weights:
            path = weight.name.split(".")[:-1][:_DEEPEST]
            sizes.update({".".join(path[: depth + 1]): weight.bytes for depth in range(len(path))})
        return dict(sizes.most_common())

    @property
    def problems(self) -> list[str]:
        data = self.external_data
        lacking = f"no .ptd beside the program has {len(data.missing)} of its {len(data.keys)} weights"
        return self.delegate_problems + [f"{lacking}: that file is missing, or from another export"] * bool(
            data.missing
        )

    @property
    def delegate_problems(self) -> list[str]:
        return [
            f"{method.name}, delegate {number} ({delegate.id}): {problem}"
            for method in self.methods
            for number, delegate in enumerate(method.delegates)
            for problem in (delegate.facts.problems if delegate.facts else ())
        ]

    def as_dict(self) -> dict[str, Any]:
        data = asdict(self)
        for entry, method in zip(data["methods"], self.methods, strict=True):
            entry["cpu_operators"] = method.cpu_operators
        return {**data, "module_bytes": self.module_bytes, "problems": self.problems}
