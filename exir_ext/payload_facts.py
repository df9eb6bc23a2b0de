"""What a backend can report about a delegate from the delegate's serialized payload alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ptekit.exir_ext.formatting import readable_size

# The approximations whose effect on a model `ptekit.verify` can measure.
FLOAT16 = "float16"
TF32 = "TF32"
TANH_GELU = "the tanh form of GELU"
INT8_INPUTS = "inputs rounded to int8"
INT8_ARITHMETIC = "int8 arithmetic"


@dataclass(frozen=True)
class PayloadCall:
    """One kernel call inside a delegate."""

    # The name of the kernel or operator that is called.
    name: str
    # The type of the call's result, as text for people to read.
    result: str
    # The earlier calls whose results this call reads, by their positions in `PayloadFacts.calls`.
    reads: Sequence[int] = ()
    # The total size of the activations that are live while the call runs.
    live_bytes: int = 0
    # The call's key in the delegate's map of debug handles, and in the runtime's profile.
    identifier: int | None = None
    # The call's memory traffic and arithmetic. It is None if the backend cannot tell.
    load: "Load | None" = None


@dataclass(frozen=True)
class Load:
    """The memory traffic and arithmetic of one call, counted from its shapes. Each operand counts once."""

    # The bytes of activations that the call reads and writes.
    moved_bytes: int = 0
    # The bytes that the call writes and then reads again itself, such as attention's scores.
    scratch_bytes: int = 0
    # The bytes of weights that the call reads.
    weight_bytes: int = 0
    # The number of multiplications or, for a call that has none, the number of elements that it reads.
    operations: int = 0
    # Whether the call only moves elements, and computes nothing.
    is_copy: bool = False


@dataclass(frozen=True)
class DelegateEvent:
    """The work that one of a delegate's events in an ETDump has timed."""

    # The `name` of the `PayloadCall` that was timed or, if there is no identifier, a name for the other work.
    name: str
    # The `identifier` of that call. It is None for other work, such as uploading an input.
    identifier: int | None = None
    # A number that all the events of one call have in common. Their times are added up.
    group: int | None = None


@dataclass(frozen=True)
class WeightPart:
    """One blob of named data. A weight may have several: its integers and its scales, or its slices."""

    # The model's name for the weight.
    name: str
    # The blob's key in the named data.
    key: str
    # The name of the type in which the blob's elements are stored.
    dtype: str


@dataclass(frozen=True)
class DeviceNeeds:
    """The limits and features that a delegate needs of a GPU. What the runtime creates for it counts too."""

    # The largest extent of any 3D texture, along each of the three axes.
    largest_texture: list[int]
    # The largest extent of any 2D texture.
    largest_2d_texture: int
    # The size of the largest buffer.
    largest_buffer_bytes: int
    # The largest number of work groups along one axis of a dispatch.
    work_groups: int
    # The optional features that the device must have.
    features: list[str]
    # The backend's named targets that meet all these needs.
    fits: list[str]

    def __or__(self, other: "DeviceNeeds") -> "DeviceNeeds":
        """Returns what a device needs in order to run both delegates."""
        return DeviceNeeds(
            largest_texture=list(map(max, self.largest_texture, other.largest_texture)),
            largest_2d_texture=max(self.largest_2d_texture, other.largest_2d_texture),
            largest_buffer_bytes=max(self.largest_buffer_bytes, other.largest_buffer_bytes),
            work_groups=max(self.work_groups, other.work_groups),
            features=sorted({*self.features, *other.features}),
            fits=[name for name in self.fits if name in other.fits],
        )

    def rows(self) -> dict[str, str]:
        """Returns the rows that a report prints, by their labels."""
        needs = []
        if any(self.largest_texture):
            needs.append(f"3D textures of {'x'.join(map(str, self.largest_texture))}")
        if self.largest_2d_texture:
            needs.append(f"2D textures of {self.largest_2d_texture}")
        needs.append(f"buffers of {readable_size(self.largest_buffer_bytes)}")
        needs.append(" and ".join(self.features) or "no optional feature")
        return {"needs": ", ".join(needs), "fits": ", ".join(self.fits) or "no named target"}


@dataclass(frozen=True)
class PayloadFacts:
    """What `Backend.describe` returns about one delegate. Only the summary is required."""

    # A description of the payload in one line.
    summary: str
    # Any further facts to show, by name. The values must be serializable as JSON.
    details: Mapping[str, Any] = field(default_factory=dict)
    # The delegate's calls, in the order in which they run.
    calls: Sequence[PayloadCall] = ()
    # The bytes that the delegate allocates for activations.
    working_bytes: int = 0
    # The keys of the named data that the delegate loads, from the program or from its data file.
    data_keys: Sequence[str] = ()
    # A sentence for each way in which the payload breaks the runtime's contract.
    problems: Sequence[str] = ()
    # A sentence for each way in which the payload goes beyond what is known to work.
    cautions: Sequence[str] = ()
    # Maps each approximation that the delegate makes to the error that it can cause, relative to the largest
    # output value. `verify` ignores the error of those named in this module, and measures their effect.
    approximations: Mapping[str, float] = field(default_factory=dict)
    # What the delegate needs of a GPU. It is None if the backend does not report that.
    needs: DeviceNeeds | None = None
    # The blobs among `data_keys` for which the file records the name of a weight.
    weights: Sequence[WeightPart] = ()
    # Whether the delegate keeps anything from one call to the next. It is None if the backend cannot tell.
    has_state: bool | None = None
    # The bytes that the delegate allocates for state, such as a KV cache, besides its stored weights.
    state_bytes: int = 0
