"""Makes the real runtime see another GPU's name, limits and features. The arithmetic stays the host's."""

import json
import os
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from ptekit.backends.vulkan.target import Feature, Quirk, Target
from ptekit.exir_ext.compilers import host_compiler, run
from ptekit.exir_ext.running import FOLDER, Runtime

_LAYER = "VK_LAYER_PTEKIT_device_profile"
_MANIFEST = {
    "file_format_version": "1.0.0",
    "layer": {
        "name": _LAYER,
        "type": "GLOBAL",
        "library_path": "./device_profile.so",
        "api_version": "1.3.0",
        "implementation_version": "1",
        "description": "Another GPU's name, limits and features",
        "functions": {f"vk{name}": name for name in ("GetInstanceProcAddr", "GetDeviceProcAddr")},
    },
}
# Values of VkPhysicalDeviceType.
_INTEGRATED = 1
_DISCRETE = 2


def with_device_profile(runtime: Runtime, target: Target) -> Runtime:
    """Returns the runtime with a Vulkan layer that reports and enforces the target's limits."""
    profile = {
        # The runtime recognises a Mali by its name.
        "NAME": f"{target.name} (Mali)" if Quirk.ALWAYS_IM2COL in target.quirks else target.name,
        "TYPE": _DISCRETE if Quirk.FLAT_READBACK in target.quirks else _INTEGRATED,
        "3D": min(target.texture_extents),
        "2D": target.weight_texture_extent,
        "BUFFER": target.buffer_bytes,
        **{feature.name: int(feature in target.features) for feature in Feature},
    }
    environment = {f"PTEKIT_DEVICE_{name}": str(value) for name, value in profile.items()}
    for variable, entry in (("VK_LAYER_PATH", FOLDER), ("VK_INSTANCE_LAYERS", _LAYER)):
        environment[variable] = os.pathsep.join(filter(None, (entry, os.environ.get(variable))))
    return replace(
        runtime,
        description=f"{runtime.description}, told the limits of {target.name}",
        files={"device_profile.json": json.dumps(_MANIFEST).encode(), "device_profile.so": _compiled_layer()},
        environment=environment,
    )


@cache
def _compiled_layer() -> bytes:
    with tempfile.TemporaryDirectory(prefix="ptekit-") as scratch:
        source = Path(__file__).with_name("layer.cpp")
        library = Path(scratch, "layer.so")
        compiler = host_compiler("running as a target")
        run(compiler, "-std=c++17", "-shared", "-fPIC", source, "-o", library)
        return library.read_bytes()
