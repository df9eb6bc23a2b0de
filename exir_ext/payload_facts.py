"""What a backend can tell of a delegate from its bytes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ptekit.exir_ext.wording import readable_size

# The approximations whose effect on a model `ptekit.verify` can measure.
FLOAT16, TF32, TANH_GELU = "float16", "TF32", "the tanh form of GELU"


@dataclass(frozen=True)
class PayloadCall:
    name: str
    result: str
    # The earlier calls whose results it reads.
    reads: Sequence[int] = ()
    # Of the activations that are alive while it runs.
    live_bytes: int = 0
    # Its key in the delegate's map of debug handles, and in the runtime's profile.
    identifier: int | None = None
    # None where the backend cannot tell.
    load: "Load | None" = None


@dataclass(frozen=True)
class Load:
    """What a call has to do, counted from its shapes. Each operand counts once."""

    # Of activations, read and written.
    moved_bytes: int = 0
    # Written and read again inside the call, as attention's scores are.
    scratch_bytes: int = 0
    weight_bytes: int = 0
    # Multiplications, or else elements read.
    operations: int = 0
    # Whether it only moves elements.
    is_copy: bool = False


@dataclass(frozen=True)
class DelegateEvent:
    """What a delegate's event in an ETDump stands for."""

    # Of a `PayloadCall`. With no identifier, it is other work, such as uploading an input.
    name: str
    identifier: int | None = None
    # Events of one call have the same.
    group: int | None = None


@dataclass(frozen=True)
class WeightPart:
    """One blob. A weight may have several: its integers and its scales, or its pieces."""

    # The model's name for the weight.
    name: str
    key: str
    dtype: str


@dataclass(frozen=True)
class DeviceNeeds:
    """The most that a delegate asks of a GPU, what the runtime makes for it included."""

    # Along each axis of a 3D one.
    largest_texture: list[int]
    largest_2d_texture: int
    largest_buffer_bytes: int
    # Along one axis of a dispatch.
    work_groups: int
    features: list[str]
    # The backend's named targets that have all of this.
    fits: list[str]

    def __or__(self, other: "DeviceNeeds") -> "DeviceNeeds":
        return DeviceNeeds(
            list(map(max, self.largest_texture, other.largest_texture)),
            max(self.largest_2d_texture, other.largest_2d_texture),
            max(self.largest_buffer_bytes, other.largest_buffer_bytes),
            max(self.work_groups, other.work_groups),
            sorted({*self.features, *other.features}),
            [name for name in self.fits if name in other.fits],
        )

    def rows(self) -> dict[str, str]:
        sizes = {
            f"3D textures of {'x'.join(map(str, self.largest_texture))}": any(self.largest_texture),
            f"2D textures of {self.largest_2d_texture}": self.largest_2d_texture,
            f"buffers of {readable_size(self.largest_buffer_bytes)}": True,
        }
        features = " and ".join(self.features) or "no optional feature"
        return {
            "needs": ", ".join([*filter(sizes.get, sizes), features]),
            "fits": ", ".join(self.fits) or "no named target",
        }


@dataclass(frozen=True)
class PayloadFacts:
    summary: str
    # Anything more, as JSON would hold it.
    details: Mapping[str, Any] = field(default_factory=dict)
    calls: Sequence[PayloadCall] = ()
    # What it allocates for activations.
    working_bytes: int = 0
    # The named data that it loads, from the program or from beside it.
    data_keys: Sequence[str] = ()
    # Where it breaks the runtime's contract.
    problems: Sequence[str] = ()
    # Where it goes beyond what is known to work.
    cautions: Sequence[str] = ()
    # Each with the error that it can cause, over the largest output. That of those above is not used.
    approximations: Mapping[str, float] = field(default_factory=dict)
    needs: DeviceNeeds | None = None
    # Those of `data_keys` whose weights the file names.
    weights: Sequence[WeightPart] = ()
    # Whether it keeps anything from one call for the next. None where the backend cannot tell.
    has_state: bool | None = None
