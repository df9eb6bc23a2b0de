"""Runs the real runtime as another GPU: with its name, limits and features, and not with its arithmetic."""

import json
import os
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from ptekit.backends.vulkan.target import Feature, Quirk, Target
from ptekit.exir_ext.compilers import host_compiler, run
from ptekit.exir_ext.running import FOLDER, Runtime

_LAYER = "VK_LAYER_PTEKIT_stand_in"
_MANIFEST = {
    "file_format_version": "1.0.0",
    "layer": {
        "name": _LAYER,
        "type": "GLOBAL",
        "library_path": "./stand_in.so",
        "api_version": "1.3.0",
        "implementation_version": "1",
        "description": "Another GPU's name, limits and features",
        "functions": {f"vk{name}": name for name in ("GetInstanceProcAddr", "GetDeviceProcAddr")},
    },
}
_INTEGRATED, _DISCRETE = 1, 2


def standing_in(runtime: Runtime, target: Target) -> Runtime:
    figures = {
        # The runtime tells a Mali by its name.
        "NAME": f"{target.name}{' (Mali)' * (Quirk.ALWAYS_IM2COL in target.quirks)}",
        "TYPE": _DISCRETE if Quirk.FLAT_READBACK in target.quirks else _INTEGRATED,
        "3D": min(target.texture_extents),
        "2D": target.weight_texture_extent,
        "BUFFER": target.buffer_bytes,
        **{feature.name: int(feature in target.features) for feature in Feature},
    }
    environment = {f"PTEKIT_STAND_IN_{name}": str(value) for name, value in figures.items()}
    for variable, ours in (("VK_LAYER_PATH", FOLDER), ("VK_INSTANCE_LAYERS", _LAYER)):
        environment[variable] = os.pathsep.join(filter(None, (ours, os.environ.get(variable))))
    return replace(
        runtime,
        description=f"{runtime.description}, told the limits of {target.name}",
        files={"stand_in.json": json.dumps(_MANIFEST).encode(), "stand_in.so": _compiled_layer()},
        environment=environment,
    )


@cache
def _compiled_layer() -> bytes:
    with tempfile.TemporaryDirectory(prefix="ptekit-") as scratch:
        source, library = Path(__file__).with_name("layer.cpp"), Path(scratch, "layer.so")
        run(
            host_compiler("standing in for a target"), "-std=c++17", "-shared", "-fPIC", source, "-o", library
        )
        return library.read_bytes()
