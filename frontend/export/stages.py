"""Resolves a request's backends and options into the stages that will partition the model, in order."""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.backend.partitioner import Partitioner

from ptekit.exir_ext.device.config import IO_CHOICES
from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.options import parse_for_each
from ptekit.exir_ext.partition import SharedPartitioner
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.preprocessor import Preprocessor
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.export.request import ExportRequest

# One of ptekit's backends with its options, or a partitioner from elsewhere.
Stage: TypeAlias = ConfiguredBackend | Partitioner
# ExecuTorch's own int4 kernels take no smaller group, which the default could otherwise be.
_LEAST_GROUP_ON_CPUS = 32


@dataclass(frozen=True)
class Pipeline:
    """How a request is to be quantized and partitioned. Making one checks the request's options."""

    recipe: Recipe | None
    stages: list[Stage]

    @classmethod
    def of(cls, request: ExportRequest) -> Self:
        recipe, backend_options = Recipe.take_from(request.quantize, request.options)
        if not request.backends:
            raise UsageError("the list of backends is empty")
        named = {choice: load_backend(choice) for choice in request.backends if isinstance(choice, str)}
        if backend_options and not named:
            raise UsageError("options are for a backend given by name: pass them to the partitioner instead")
        parsed = parse_for_each([backend.options for backend in named.values()], backend_options)
        options = dict(zip(named, parsed, strict=True))

        stages: list[Stage] = []
        for choice in request.backends:
            if isinstance(choice, str):
                stage: Stage = ConfiguredBackend(named[choice], options[choice])
            elif isinstance(choice, SharedPartitioner):
                stage = ConfiguredBackend(choice.backend, choice.options)
            elif isinstance(choice, Partitioner):
                stage = choice
            else:
                raise UsageError(f"a backend is a name or an instance of a partitioner, not {choice!r}")
            if request.require_full and isinstance(stage, ConfiguredBackend):
                stage = ConfiguredBackend(stage.backend, replace(stage.options, keep_small_partitions=True))
            stages.append(stage)
        pipeline = cls(recipe, stages)
        is_for_a_cpu = pipeline.backends and pipeline.backends[0].backend.wraps
        if recipe and recipe.scheme in ("int4", "auto") and is_for_a_cpu:
            pipeline = cls(replace(recipe, group_size=recipe.group_size or _LEAST_GROUP_ON_CPUS), stages)
        pipeline.check_io(request.io)
        return pipeline

    @property
    def backends(self) -> list[ConfiguredBackend]:
        """The stages that are ptekit's own."""
        return [stage for stage in self.stages if isinstance(stage, ConfiguredBackend)]

    @property
    def is_direct(self) -> bool:
        """Whether ptekit can drive every stage itself, in place of ExecuTorch's standard flow.

        A wrapped backend leaves a program in the edge dialect, so none of ptekit's can follow one directly.
        """
        are_all_ours = len(self.backends) == len(self.stages)
        return are_all_ours and not any(stage.backend.wraps for stage in self.backends[:-1])

    def replacing(self, old: Stage, new: Stage) -> Self:
        return replace(self, stages=[new if stage is old else stage for stage in self.stages])

    @property
    def delegates_branches(self) -> bool:
        """Whether a branch of `torch.cond` may hold delegates. ExecuTorch plans branches in host memory."""
        return self.is_direct and all(stage.device.is_host for stage in self.backends)

    def without_compilers(self) -> Self:
        """Returns a pipeline that partitions alike, and gives each delegate an empty payload."""
        for stage in self.stages[:-1]:
            if isinstance(stage, ConfiguredBackend) and stage.backend.wraps:
                raise UsageError(f"explain takes {stage.backend.name} only as the last backend")
        return replace(self, stages=[_without_compiler(stage) for stage in self.stages])

    def check_io(self, io: str) -> None:
        if io not in IO_CHOICES:
            raise unknown_name("io", io, IO_CHOICES)
        if io == "device" and self.is_direct and all(stage.device.is_host for stage in self.backends):
            names = " and ".join(stage.backend.name for stage in self.backends)
            raise UsageError(
                f'io="device" needs a target_device, and with {names} '
                "every tensor between calls is on the host"
            )


def _without_compiler(stage: Stage) -> ConfiguredBackend:
    if not isinstance(stage, ConfiguredBackend):
        raise UsageError(f"{type(stage).__name__} cannot partition without compiling: use ptekit.lower")
    members = {"options": stage.backend.options, "build": staticmethod(lambda *_: PreprocessResult())}
    details = type(stage.backend.delegate_id, (Preprocessor,), members)
    return ConfiguredBackend(replace(stage.backend, details=details), stage.options)
