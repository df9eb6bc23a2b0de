"""What a report holds."""

from dataclasses import dataclass, field

from ptekit.exir_ext.device import Transfer
from ptekit.exir_ext.payload_facts import DeviceNeeds


@dataclass(frozen=True)
class Partition:
    method: str
    backend: str
    operators: dict[str, int]
    # On each call, at the upper bounds. Unknown for a partitioner from elsewhere.
    bytes_in: int | None = None
    bytes_out: int | None = None


@dataclass(frozen=True)
class CpuOperator:
    method: str
    operator: str
    reason: str
    module: str
    source: str


@dataclass(frozen=True)
class Approximation:
    method: str
    operator: str
    description: str
    module: str
    source: str


@dataclass(frozen=True)
class InputCheck:
    method: str
    # What must be so, or the call fails.
    requirement: str
    # The CPU kernel that it takes, if the runtime's own operators do not suffice.
    kernel: str | None


@dataclass(frozen=True)
class StoredWeight:
    name: str
    # Those whose calls read it. A tied weight has several.
    modules: tuple[str, ...]
    encoding: str
    bytes: int
    # The root mean square of what it lost, over its own. None if it came quantized.
    error: float | None
    # Why it has not the encoding that was asked for.
    note: str = ""


@dataclass
class Findings:
    partitions: list[Partition] = field(default_factory=list)
    cpu_operators: list[CpuOperator] = field(default_factory=list)
    approximations: list[Approximation] = field(default_factory=list)
    # Like approximations in form, but exact.
    notes: list[Approximation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Of state that a delegate cannot hold and, once the program is emitted, between host and device.
    transfers: list[Transfer] = field(default_factory=list)
    # These are known once the program is emitted, which a partitioner never sees.
    size_bytes: int | None = None
    # Of the weights that are in `.ptd` files.
    data_bytes: int = 0
    # From a dry run: why the export would fail.
    obstacle: str | None = None
    # Of all the partitions together. Known once they are compiled.
    needs: DeviceNeeds | None = None
    # Listed if any are small.
    weights: list[StoredWeight] = field(default_factory=list)
    # Those by which the file refuses invalid inputs. They are no CPU operators of the model's.
    checks: list[InputCheck] = field(default_factory=list)
