"""Finds targets by name, or in a `vulkaninfo` report. docs/vulkan-targets.md has each limit's source."""

import json
import re
from pathlib import Path
from typing import Any

from ptekit.backends.vulkan.target import Feature, Quirk, Target
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.options import items

_FP16_ONLY = frozenset([Feature.FLOAT16])
_NO_QUIRKS = frozenset[Quirk]()

FAMILIES = {
    target.name: target
    for target in (
        Target("adreno6", features=_FP16_ONLY, quirks=_NO_QUIRKS, prefers_im2col=True),
        Target("adreno7", features=frozenset(Feature), quirks=_NO_QUIRKS, prefers_im2col=True),
        Target("adreno8", features=frozenset(Feature), quirks=frozenset([Quirk.UNSTEADY_PRODUCTS])),
        Target("mali", features=_FP16_ONLY, quirks=frozenset([Quirk.ALWAYS_IM2COL])),
        Target("powervr", weight_texture_extent=4096, quirks=_NO_QUIRKS),
        Target(
            "desktop",
            features=frozenset(Feature),
            quirks=frozenset([Quirk.FLAT_READBACK, Quirk.HALF_PRODUCTS]),
        ),
    )
}

# The runtime counts a feature as present only if the device has all of its flags.
_FLAGS = {
    Feature.FLOAT16: {"storageBuffer16BitAccess", "shaderFloat16"},
    Feature.BYTE_STORAGE: {"storageBuffer8BitAccess", "shaderInt8"},
}
_LARGEST_REPORT = 2**24
_INTEGRATED_GPU = (1, "VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU")
# A target spelled out: its name, 3D extent, 2D extent, buffer range and work groups, then its features and
# quirks. An example is `tiny@16/64/16384/65535+FLOAT16`.
_SPELLED_OUT = re.compile(r"([\w .-]+)@([1-9]\d*)/([1-9]\d*)/([1-9]\d*)/([1-9]\d*)((?:\+[A-Z\d_]+)*)")


def parse_targets(value: Any) -> tuple[str, ...]:
    """Parses the `targets` option.

    A report's path is replaced by its spelled-out limits, so that a program does not depend on that path.
    """
    return tuple(sorted({_canonical(str(item)) for item in items(() if value is None else value)}))


def find_target(name: str) -> Target:
    """Returns the target with this name, report or spelled-out limits. Raises ValueError if there is none."""
    text = _canonical(name)
    if text in FAMILIES:
        return FAMILIES[text]
    device, *numbers, flags = _SPELLED_OUT.findall(text)[0]
    extent, weight_extent, buffer_bytes, work_groups = map(int, numbers)
    return Target(
        name=device,
        texture_extents=(extent, extent, extent),
        weight_texture_extent=weight_extent,
        buffer_bytes=buffer_bytes,
        work_groups=work_groups,
        features=frozenset(feature for feature in Feature if feature.name in flags.split("+")),
        quirks=frozenset(quirk for quirk in Quirk if quirk.name in flags.split("+")),
        prefers_im2col=bool(re.search(r"(?i)adreno\D*[67]\d\d", device)),
    )


def target_named(name: str) -> Target:
    """Returns what `find_target` does, but raises a UsageError for a bad name."""
    try:
        return find_target(name)
    except ValueError as error:
        raise UsageError(f"bad target {name!r}: {error}") from None


def _canonical(text: str) -> str:
    """Returns a family's name, or else a spelled-out target, which it reads from a report if need be."""
    if text.strip().lower() in FAMILIES:
        return text.strip().lower()
    if _SPELLED_OUT.fullmatch(text):
        return text
    if not text.lower().endswith(".json"):
        raise ValueError(f"expected {', '.join(FAMILIES)}, or a .json file from `vulkaninfo --json`")
    try:
        with Path(text).expanduser().open("rb") as file:
            contents = file.read(_LARGEST_REPORT + 1)
        if len(contents) > _LARGEST_REPORT:
            raise ValueError("it is over 16 MiB")
        return _spell_out(json.loads(contents))
    except OSError as error:
        raise ValueError(f"cannot read {text}: {error.strerror}") from None
    except KeyError as error:
        raise ValueError(f"{text} is no report of `vulkaninfo --json`: it has no {error}") from None
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{text} is no report of `vulkaninfo --json`: {error}") from None


def _spell_out(report: dict[str, Any]) -> str:
    """Returns the spelled-out target of a `vulkaninfo --json` report.

    Since 2022 a report is a Vulkan profile. In an older one, the structures are at the top level.
    """
    device = report["capabilities"]["device"] if "capabilities" in report else {}
    structures = device.get("properties", report) | device.get("features", {})
    properties = structures["VkPhysicalDeviceProperties"]
    fields: dict[str, Any] = {}
    for structure in structures.values():
        if isinstance(structure, dict):
            fields |= structure
    name = properties["deviceName"]
    limits = properties["limits"]
    is_integrated = properties["deviceType"] in _INTEGRATED_GPU
    has_cooperative_matrices = fields.get("cooperativeMatrix") and fields.get("subgroupSize") == 64
    has: dict[Feature | Quirk, object] = {
        **{feature: all(map(fields.get, flags)) for feature, flags in _FLAGS.items()},
        Quirk.ALWAYS_IM2COL: re.search(r"(?i)mali|immortalis", name),
        Quirk.FLAT_READBACK: not is_integrated,
        Quirk.HALF_PRODUCTS: has_cooperative_matrices and not is_integrated,
        Quirk.UNSTEADY_PRODUCTS: re.search(r"(?i)adreno\D*8\d\d", name),
    }
    keys = ("maxImageDimension3D", "maxImageDimension2D", "maxStorageBufferRange")
    numbers = [*(int(limits[key]) for key in keys), min(map(int, limits["maxComputeWorkGroupCount"]))]
    if min(numbers) < 64:
        raise ValueError("its limits are below Vulkan's least")
    label = " ".join(re.findall(r"[\w.-]+", name, re.ASCII))[:64] or "device"
    return f"{label}@{'/'.join(map(str, numbers))}" + "".join(f"+{flag.name}" for flag in has if has[flag])
