"""Targets by name, or from `vulkaninfo`. docs/vulkan-targets.md gives the source of each figure."""

import json
import re
from pathlib import Path
from typing import Any

from ptekit.backends.vulkan.target import Feature, Quirk, Target
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.options import items

_HALVES, _NO_QUIRKS = frozenset([Feature.FLOAT16]), frozenset[Quirk]()

FAMILIES = {
    target.name: target
    for target in (
        Target("adreno6", features=_HALVES, quirks=_NO_QUIRKS),
        Target("adreno7", features=frozenset(Feature), quirks=_NO_QUIRKS),
        Target("adreno8", features=frozenset(Feature), quirks=frozenset([Quirk.UNSTEADY_PRODUCTS])),
        Target("mali", features=_HALVES, quirks=frozenset([Quirk.ALWAYS_IM2COL])),
        Target("powervr", weight_texture_extent=4096, quirks=_NO_QUIRKS),
        Target(
            "desktop",
            features=frozenset(Feature),
            quirks=frozenset([Quirk.FLAT_READBACK, Quirk.HALF_PRODUCTS]),
        ),
    )
}

# The runtime counts a feature as present only with all of these.
_FLAGS = {
    Feature.FLOAT16: {"storageBuffer16BitAccess", "shaderFloat16"},
    Feature.BYTE_STORAGE: {"storageBuffer8BitAccess", "shaderInt8"},
}
_LARGEST_REPORT = 2**24
# A device's name; its 3D extent, 2D extent, buffer range and work groups; its features and quirks.
_SPELLED_OUT = re.compile(r"([\w .-]+)@([1-9]\d*)/([1-9]\d*)/([1-9]\d*)/([1-9]\d*)((?:\+[A-Z\d_]+)*)")


def parse_targets(value: Any) -> tuple[str, ...]:
    """A report is replaced by its figures, so that a program does not depend on where that file was."""
    return tuple(sorted({_canonical(str(item)) for item in items(() if value is None else value)}))


def find_target(name: str) -> Target:
    """Raises ValueError on an unknown one."""
    if (text := _canonical(name)) in FAMILIES:
        return FAMILIES[text]
    (device, *numbers, flags), *_ = _SPELLED_OUT.findall(text)
    extent, weight_extent, buffer_bytes, work_groups = map(int, numbers)
    return Target(
        name=device,
        texture_extents=(extent, extent, extent),
        weight_texture_extent=weight_extent,
        buffer_bytes=buffer_bytes,
        work_groups=work_groups,
        features=frozenset(each for each in Feature if each.name in flags.split("+")),
        quirks=frozenset(each for each in Quirk if each.name in flags.split("+")),
    )


def target_named(name: str) -> Target:
    try:
        return find_target(name)
    except ValueError as error:
        raise UsageError(f"bad target {name!r}: {error}") from None


def _canonical(text: str) -> str:
    if text.strip().lower() in FAMILIES:
        return text.strip().lower()
    if _SPELLED_OUT.fullmatch(text):
        return text
    if not text.lower().endswith(".json"):
        raise ValueError(f"expected {', '.join(FAMILIES)}, or a .json file from `vulkaninfo --json`")
    try:
        with Path(text).expanduser().open("rb") as file:
            if len(contents := file.read(_LARGEST_REPORT + 1)) > _LARGEST_REPORT:
                raise ValueError("it is over 16 MiB")
        return _figures(json.loads(contents))
    except OSError as error:
        raise ValueError(f"cannot read {text}: {error.strerror}") from None
    except KeyError as error:
        raise ValueError(f"{text} is no report of `vulkaninfo --json`: it has no {error}") from None
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{text} is no report of `vulkaninfo --json`: {error}") from None


def _figures(report: dict[str, Any]) -> str:
    """Since 2022 it is a Vulkan profile. Before, the structures stood at the top."""
    device = report["capabilities"]["device"] if "capabilities" in report else {}
    structures = device.get("properties", report) | device.get("features", {})
    properties = structures["VkPhysicalDeviceProperties"]
    fields = {
        name: value for each in structures.values() if isinstance(each, dict) for name, value in each.items()
    }
    name, limits = properties["deviceName"], properties["limits"]
    is_integrated = properties["deviceType"] in (1, "VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU")
    has: dict[Feature | Quirk, object] = {
        **{feature: all(map(fields.get, flags)) for feature, flags in _FLAGS.items()},
        Quirk.ALWAYS_IM2COL: re.search(r"(?i)mali|immortalis", name),
        Quirk.FLAT_READBACK: not is_integrated,
        Quirk.HALF_PRODUCTS: fields.get("cooperativeMatrix")
        and fields.get("subgroupSize") == 64
        and not is_integrated,
        Quirk.UNSTEADY_PRODUCTS: re.search(r"(?i)adreno\D*8\d\d", name),
    }
    keys = ("maxImageDimension3D", "maxImageDimension2D", "maxStorageBufferRange")
    numbers = [*(int(limits[key]) for key in keys), min(map(int, limits["maxComputeWorkGroupCount"]))]
    if min(numbers) < 64:
        raise ValueError("its limits are below Vulkan's least")
    label = " ".join(re.findall(r"[\w.-]+", name, re.ASCII))[:64] or "device"
    return f"{label}@{'/'.join(map(str, numbers))}" + "".join(f"+{flag.name}" for flag in has if has[flag])
