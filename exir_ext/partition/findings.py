"""The records that a report holds."""

from dataclasses import dataclass, field

from ptekit.exir_ext.device import Transfer
from ptekit.exir_ext.payload_facts import DeviceNeeds


@dataclass(frozen=True)
class Partition:
    """One delegate call, with the number of calls of each operator inside it."""

    method: str
    backend: str
    operators: dict[str, int]
    # The bytes that enter and leave on each call, at the sizes' upper bounds. They are None for a partitioner
    # that is not ptekit's.
    bytes_in: int | None = None
    bytes_out: int | None = None


@dataclass(frozen=True)
class CpuOperator:
    """A call that stays on the CPU, with the reason and its place in the model."""

    method: str
    operator: str
    reason: str
    module: str
    source: str


@dataclass(frozen=True)
class Approximation:
    """A call whose result differs from eager PyTorch's by design, with its place in the model."""

    method: str
    operator: str
    description: str
    module: str
    source: str


@dataclass(frozen=True)
class InputCheck:
    """A check by which the file refuses invalid inputs."""

    method: str
    # The condition that must hold, or the call fails.
    requirement: str
    # The CPU kernel that the check needs, if the runtime's built-in operators do not suffice.
    kernel: str | None


@dataclass(frozen=True)
class StoredWeight:
    """A weight as the file stores it."""

    name: str
    # The modules whose calls use the weight. A tied weight has several.
    modules: tuple[str, ...]
    encoding: str
    bytes: int
    # The RMS of the quantization error, relative to the weight's RMS. It is None if the weight came
    # quantized.
    error: float | None
    # Why the weight does not have the encoding that was asked for.
    note: str = ""


@dataclass(frozen=True)
class LayerPrecision:
    """What `quantize="auto"` chose for the layers that use one weight, or for some calls that have none."""

    name: str
    weight: str | None
    activations: str
    saved_weight_bytes: int
    # The bytes that its calls no longer read and write, at the sizes' upper bounds. Conversions do not count.
    saved_activation_bytes: int
    # Its estimated share of the held-out loss.
    loss: float


@dataclass(frozen=True)
class ChosenPrecisions:
    """The outcome of `quantize="auto"`."""

    # The name of the loss, such as "1 - cosine".
    measure: str
    max_loss: float
    held_out_loss: float
    # The held-out loss with its margin for further data, which is what `max_loss` limits.
    loss_bound: float
    # For a classifier, the share of the held-out inputs whose class changes, if only between tied ones.
    top_1_disagreement: float | None
    calibration_calls: int
    held_out_calls: int
    layers: list[LayerPrecision]


@dataclass
class Findings:
    """Everything that an export found out about a program."""

    partitions: list[Partition] = field(default_factory=list)
    cpu_operators: list[CpuOperator] = field(default_factory=list)
    approximations: list[Approximation] = field(default_factory=list)
    # Remarks on calls whose results are exact.
    notes: list[Approximation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Transfers of state that a delegate cannot hold and, once the program is emitted, between host and
    # device.
    transfers: list[Transfer] = field(default_factory=list)
    # The sizes are known once the program is emitted, which a partitioner never sees.
    size_bytes: int | None = None
    # The size of the weights that are in `.ptd` files.
    data_bytes: int = 0
    # After a dry run, why the export would fail.
    obstacle: str | None = None
    # What all the partitions together need of a device. It is known once they are compiled.
    needs: DeviceNeeds | None = None
    # The weights are listed only if some of them are quantized.
    weights: list[StoredWeight] = field(default_factory=list)
    # The file's input checks. They do not count as CPU operators of the model.
    checks: list[InputCheck] = field(default_factory=list)
    # What `quantize="auto"` chose.
    precision: ChosenPrecisions | None = None
    # How an app is to tokenize, if the program comes with a tokenizer.
    tokenizer: str | None = None
    # What became of the checkpoint's quantized tensors or its adapter.
    checkpoint: list[str] = field(default_factory=list)
