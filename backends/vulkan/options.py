"""The Vulkan backend's options, their compile specs, and the target that they describe."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any, Self

from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.backends.vulkan.families import FAMILIES, find_target, parse_targets
from ptekit.backends.vulkan.ir import Layout
from ptekit.backends.vulkan.ir.storage import TEXTURES
from ptekit.backends.vulkan.target import Feature, Target
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.options import Options, boolean, items, module_names, option
from ptekit.exir_ext.tuning import Table

# These options get other keys, since the runtime would misread specs of their own names as numbers. It needs
# neither: every tensor has its layout in the payload.
_SPEC_KEYS = {"storage_type_override": "preferred_storage", "memory_layout_override": "preferred_packing"}
# The default of `texture_limits`, which `__post_init__` replaces by the targets' own.
_FROM_TARGETS: Any = ()
# The variants that a tuning table may name.
VARIANT_NAMES = ("im2col", "direct", "product", "convolution", "buffers", "products", "products on buffers")


def _extents(value: Any) -> tuple[int, int, int]:
    sizes = [str(size) for size in items(value.replace("x", ",") if isinstance(value, str) else value)]
    if len(sizes) != 3 or not all(size.isdigit() and int(size) > 0 for size in sizes):
        raise ValueError("expected three positive integers, as in 2048,2048,2048")
    width, height, depth = map(int, sizes)
    return width, height, depth


def _fraction(value: Any) -> float:
    if not 0 < float(value) <= 1:
        raise ValueError("expected a number above 0 and up to 1, such as 1e-3")
    return float(value)


def _tuning(value: Any) -> Table | None:
    return None if value is None else Table.parse(value, "vulkan", VARIANT_NAMES)


def _one_of(**names: str) -> Callable[[Any], str | None]:
    """Returns a parser that takes our names, which are the keywords, and those of ExecuTorch's enums."""

    def parse(value: Any) -> str | None:
        text = str(getattr(value, "name", value)).strip()
        if value is None or text.upper().startswith("DEFAULT"):
            return None
        for name, upstream_name in names.items():
            if text.lower() in (name, upstream_name.lower()):
                return name
        raise ValueError(f"expected {' or '.join(names)}")

    return parse


@dataclass(frozen=True)
class VulkanOptions(Options):
    exact_gelu: bool = option(
        False, boolean, "write GELU out in 16 GPU calls, so that it is exact before ExecuTorch 1.6.0 too"
    )
    texture_limits: tuple[int, int, int] = option(
        _FROM_TARGETS, _extents, "the largest 3D texture, in place of that of the targets"
    )
    skip_memory_planning: bool = option(False, boolean, "give every tensor memory of its own")
    force_fp16: bool = option(False, boolean, "store and compute in float16 where that cannot overflow a sum")
    downcast_64_bit: bool = option(True, boolean, "lower int64 as int32; if false, it stays on the CPU")
    storage_type_override: str | None = option(
        None,
        _one_of(buffer="BUFFER", texture="TEXTURE_3D"),
        "buffer or texture, wherever an operator allows it",
    )
    memory_layout_override: str | None = option(
        None,
        _one_of(width="TENSOR_WIDTH_PACKED", channels="TENSOR_CHANNELS_PACKED"),
        "width or channels: how textures are packed, wherever an operator allows it",
    )
    targets: tuple[str, ...] = option(
        (), parse_targets, f"the GPUs to fit, of {', '.join(FAMILIES)}, or files from `vulkaninfo --json`"
    )

    float32_modules: tuple[str, ...] = option((), module_names, "modules that force_fp16 leaves in float32")
    fp16_error_budget: float = option(
        1e-2, _fraction, "with force_fp16, the error allowed, over the largest output"
    )
    tuning: Table | None = option(None, _tuning, "a table from `ptekit tune`, whose variants to use")

    def __post_init__(self) -> None:
        if not self.texture_limits:
            object.__setattr__(self, "texture_limits", _common_target(self.targets).texture_extents)
        for target in map(find_target, self.targets if self.force_fp16 else ()):
            if Feature.FLOAT16 not in target.features:
                raise UsageError(
                    f"force_fp16 needs 16-bit floats, which {target.name} is not known to have. "
                    "If your device has them, give its `vulkaninfo --json` as the target"
                )

    @property
    def target(self) -> Target:
        return _target_for(self)

    @property
    def needs_calibration(self) -> bool:
        return self.force_fp16

    @property
    def named_modules(self) -> tuple[str, ...]:
        return (*super().named_modules, *self.float32_modules)

    def to_compile_specs(self) -> list[CompileSpec]:
        return [
            CompileSpec(_SPEC_KEYS.get(spec.key, spec.key), spec.value)
            for spec in super().to_compile_specs()
            if spec.key != "texture_limits"
            or self.texture_limits != _common_target(self.targets).texture_extents
        ]

    @classmethod
    def from_compile_specs(cls, specs: Iterable[CompileSpec]) -> Self:
        names = {key: name for name, key in _SPEC_KEYS.items()}
        return super().from_compile_specs(
            CompileSpec(names.get(spec.key, spec.key), spec.value) for spec in specs
        )


def _common_target(targets: tuple[str, ...]) -> Target:
    """Returns the target that has only what all of the named ones can do."""
    return reduce(operator.and_, map(find_target, targets)) if targets else Target()


@lru_cache(maxsize=16)
def _target_for(options: VulkanOptions) -> Target:
    preferred: Iterable[Layout] = TEXTURES if options.storage_type_override else Layout
    if options.storage_type_override == "buffer":
        preferred = [Layout.BUFFER]
    elif options.memory_layout_override:
        preferred = [Layout[options.memory_layout_override.upper()]]
    # Nothing is fp16 unless the user asks or the model is. If no device is named, that is taken to mean that
    # the device has fp16.
    assumed = set() if options.targets else {Feature.FLOAT16}
    devices = _common_target(options.targets)
    return replace(
        devices,
        texture_extents=options.texture_limits,
        features=devices.features | assumed,
        preferred_layouts=frozenset(preferred),
        prefers_float16=options.force_fp16,
        tuning=options.tuning,
    )
