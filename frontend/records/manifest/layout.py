"""The parts of a manifest. Its JSON Schema is made from these classes, with their docstrings.

A new field or step keeps the version. Removing a field, or changing what one means, raises it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal, NewType

from ptekit.exir_ext.payload_facts import DeviceNeeds

FORMAT: Final = "ptekit-manifest"
VERSION: Final = 1

# One step of pre-processing or post-processing, as JSON.
StepData = NewType("StepData", dict[str, Any])


@dataclass(frozen=True)
class SourceModel:
    """The model that the program was made from.

    `name` is its name on the `hub`, and `revision` is a commit, or the name of torchvision's weights. Both
    are null for a model from a folder or from memory.
    """

    hub: str
    name: str | None
    revision: str | None
    architecture: str | None
    has_random_weights: bool


@dataclass(frozen=True)
class AxisRange:
    """An axis whose size may be `min`, `min + step` and so on, up to `max`.

    Within a method, the axes that have one `symbol` grow together, by one step each. An axis with no symbol
    follows from several others.
    """

    axis: int
    min: int | None
    max: int
    step: int
    symbol: int | None


@dataclass(frozen=True)
class Input:
    """An input, in the order of the call. `shape` is the largest, and is null if the input is no tensor."""

    name: str
    dtype: str
    shape: Sequence[int] | None
    dynamic_axes: Sequence[AxisRange]
    device: str | None


@dataclass(frozen=True)
class Output:
    """An output, in the order of the results. If it `is_dynamic`, then `shape` is the largest."""

    name: str
    dtype: str
    shape: Sequence[int] | None
    is_dynamic: bool
    device: str | None


@dataclass(frozen=True)
class MethodMemory:
    """What a loaded method allocates besides weights.

    `planned_bytes` is the runtime's share on each device. `delegate_bytes` is for the activations and the
    state inside delegates. It is null if one of them does not report that.
    """

    planned_bytes: Mapping[str, int]
    delegate_bytes: int | None


@dataclass(frozen=True)
class MethodEntry:
    """A method that computes. A call fails unless its inputs meet all the `checks`."""

    inputs: Sequence[Input]
    outputs: Sequence[Output]
    checks: Sequence[str]
    backends: Sequence[str]
    memory: MethodMemory


@dataclass(frozen=True)
class SpecialToken:
    """A special token's text and id."""

    text: str
    id: int


@dataclass(frozen=True)
class CppTokenizer:
    """How an app tokenizes with ExecuTorch's C++ library.

    The class `reader` loads `file`, which is a key of `files`. Both are null if no file can serve. With the
    arguments `bos` and `eos`, its `encode` adds the special tokens that the model expects around a text.
    `problem` says why there is no file, or on which texts the results differ from transformers'.
    """

    file: str | None = None
    reader: str | None = None
    bos: int = 0
    eos: int = 0
    problem: str | None = None

    def __str__(self) -> str:
        advice = "use the model's tokenizer in Hugging Face's tokenizers library"
        if self.file is None:
            return f"not for ExecuTorch's C++ tokenizer, since {self.problem}: {advice}"
        loads = f"ExecuTorch's C++ {self.reader} loads the {self.file}"
        if self.problem:
            return f"{loads}, but {self.problem}: for those, {advice}"
        return f"{loads}, and gives the same ids with bos={self.bos} and eos={self.eos}"


@dataclass(frozen=True)
class TokenizerEntry:
    """A tokenizer in Hugging Face's format. `file` and `chat_template` are keys of `files`.

    Each id must be below `vocabulary`. A reply ends at any of the `stop_tokens`.
    """

    file: str
    chat_template: str | None
    vocabulary: int
    special_tokens: Mapping[str, SpecialToken]
    stop_tokens: Sequence[int]
    cpp: CppTokenizer


@dataclass(frozen=True)
class BackendEntry:
    """A delegate's `id` in the runtime, and the GPUs that the program fits, if that backend names any."""

    id: str
    targets: Sequence[str] | None


@dataclass(frozen=True)
class Requirements:
    """What the runtime must have linked, for all of `files`, and the limits and features of a GPU.

    `executorch` is the release of the runtime that the program was made for.
    """

    executorch: str
    backends: Sequence[BackendEntry]
    cpu_kernels: Sequence[str]
    gpu: DeviceNeeds | None


@dataclass(frozen=True)
class Memory:
    """The bytes of the stored weights, and of all that the methods allocate besides.

    If `is_complete` is false, a delegate allocates more than it reports. A backend may also hold a weight in
    a larger form than the stored one, or once for each method.
    """

    weight_bytes: int
    working_bytes: int
    is_complete: bool


@dataclass(frozen=True)
class Precision:
    """The model's `dtype`, the `--quantize` scheme, and each approximation that a delegate makes.

    For a quantized model, `weight_encodings` has the bytes that are stored in each encoding.
    """

    dtype: str
    quantize: str | None
    weight_encodings: Mapping[str, int]
    approximations: Sequence[str]


@dataclass(frozen=True)
class FileEntry:
    """A file's size and digest. The manifest inside a program has null for the program's own."""

    bytes: int | None
    sha256: str | None


@dataclass(frozen=True)
class Manifest:
    """What an app needs to know to use an ExecuTorch program that ptekit exported.

    `constants` has the result of each other method that takes no input. A key of `files` is what follows the
    program's name in that file's name, such as `.pte` or `.tokenizer.json`. `labels` names each class.
    """

    format: Literal["ptekit-manifest"]
    version: Literal[1]
    exporter: str
    task: str | None
    runner: str | None
    source: SourceModel
    precision: Precision
    methods: Mapping[str, MethodEntry]
    constants: Mapping[str, Any]
    preprocessing: Sequence[StepData]
    postprocessing: Sequence[StepData]
    tokenizer: TokenizerEntry | None
    requires: Requirements
    memory: Memory
    files: Mapping[str, FileEntry]
    labels: Sequence[str] | None
