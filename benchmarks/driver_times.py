"""Times Vulkan files on the two drivers that run shaders on the CPU."""

import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ptekit.backends.vulkan import BACKEND
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.program.runtime import RuntimeProcess
from ptekit.exir_ext.running import RuntimeRequest
from ptekit.tests.support.vulkan_drivers import SWIFTSHADER

# What each driver adds to the environment. The first is the driver that the environment names already.
DRIVERS = {"Lavapipe": {}, "SwiftShader": {"VK_DRIVER_FILES": str(SWIFTSHADER)}}


def milliseconds_by_driver(path: Path, calls: Sequence[Sequence[Any]]) -> list[str]:
    """Returns each driver's median time for the calls after the first, or "fails" if it cannot run them."""
    runtime = BACKEND.find_runtime()
    assert runtime is not None
    request = RuntimeRequest(path, calls=[("forward", inputs) for inputs in calls], returns_outputs=False)
    cells = []
    for environment in DRIVERS.values():
        with closing(RuntimeProcess([replace(runtime, environment=environment)])) as process:
            try:
                _, *results = process.ask(request)
            except PtekitError:
                cells.append("fails")
            else:
                cells.append(f"{1e3 * statistics.median(result.seconds for result in results):,.0f}")
    return cells
