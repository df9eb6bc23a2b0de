"""Resolves a request's backends and options into the stages that will partition the model, in order."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self, TypeAlias

from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.backend.partitioner import Partitioner

from ptekit.exir_ext.decoder_style import DecoderStyle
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
    # The stages of each method that has its own, and under None those of all other methods.
    stages: Mapping[str | None, Sequence[Stage]]

    @classmethod
    def of(cls, request: ExportRequest) -> Self:
        recipe, backend_options = Recipe.take_from(request.quantize, request.options)
        named = {choice: load_backend(choice) for choice in request.backends if isinstance(choice, str)}
        if backend_options and not named:
            raise UsageError("options are for a backend given by name: pass them to the partitioner instead")
        parsed = parse_for_each([backend.options for backend in named.values()], backend_options)
        options = dict(zip(named, parsed, strict=True))

        def stage_for(choice: object) -> Stage:
            if isinstance(choice, str):
                stage = ConfiguredBackend(named[choice], options[choice])
            elif isinstance(choice, SharedPartitioner):
                stage = ConfiguredBackend(choice.backend, choice.options)
            elif isinstance(choice, Partitioner):
                return choice
            else:
                raise UsageError(f"a backend is a name or an instance of a partitioner, not {choice!r}")
            if request.require_full:
                return ConfiguredBackend(stage.backend, replace(stage.options, keep_small_partitions=True))
            return stage

        stages = {
            method: [stage_for(choice) for choice in choices]
            for method, choices in request.backends_by_method.items()
        }
        is_for_a_cpu = any(first.backend.wraps for each in stages.values() for first in _ours(each)[:1])
        if recipe and recipe.scheme in ("int4", "auto") and is_for_a_cpu:
            recipe = replace(recipe, group_size=recipe.group_size or _LEAST_GROUP_ON_CPUS)
        pipeline = cls(recipe, stages)
        pipeline.check_io(request.io)
        return pipeline

    def for_methods(self, methods: Collection[str]) -> Self:
        """Returns a pipeline that has stages under each of these names, and under no other."""
        for method in self.stages:
            if method is not None and method not in methods:
                raise unknown_name("method", method, methods)
        return replace(self, stages={method: self.stages_of(method) for method in methods})

    def stages_of(self, method: str) -> Sequence[Stage]:
        return self.stages.get(method) or self.stages[None]

    def backends_of(self, method: str) -> list[ConfiguredBackend]:
        """Returns the stages of a method that are ptekit's own."""
        return _ours(self.stages_of(method))

    @property
    def backends(self) -> list[ConfiguredBackend]:
        """The stages that are ptekit's own. One that several methods have is listed once."""
        ours = [stage for stages in self.stages.values() for stage in _ours(stages)]
        return [stage for number, stage in enumerate(ours) if stage not in ours[:number]]

    @property
    def is_direct(self) -> bool:
        """Whether ptekit can drive every stage itself, in place of ExecuTorch's standard flow.

        A wrapped backend leaves a program in the edge dialect, so none of ptekit's can follow one directly.
        """
        are_all_ours = all(len(_ours(stages)) == len(stages) for stages in self.stages.values())
        return are_all_ours and not self._wrapped_before_the_end()

    @property
    def decoder_style(self) -> DecoderStyle:
        """What the first backend of `forward` asks of a language model."""
        stages = self.stages.get("forward") or self.stages.get(None)
        if not (self.is_direct and stages):
            return DecoderStyle()
        first = _ours(stages)[0]
        return first.backend.decoder_style(first.options)

    def replacing(self, old: Stage, new: Stage) -> Self:
        return self._mapped(lambda stage: new if stage == old else stage)

    @property
    def delegates_branches(self) -> bool:
        """Whether a branch of `torch.cond` may hold delegates. ExecuTorch plans branches in host memory."""
        return self.is_direct and all(stage.device.is_host for stage in self.backends)

    def without_compilers(self) -> Self:
        """Returns a pipeline that partitions alike, and gives each delegate an empty payload."""
        if misplaced := self._wrapped_before_the_end():
            raise UsageError(f"explain takes {misplaced[0].backend.name} only as the last backend")
        return self._mapped(_without_compiler)

    def check_io(self, io: str) -> None:
        if io not in IO_CHOICES:
            raise unknown_name("io", io, IO_CHOICES)
        if io == "device" and self.is_direct and all(stage.device.is_host for stage in self.backends):
            names = " and ".join(stage.backend.name for stage in self.backends)
            raise UsageError(
                f'io="device" needs a target_device, and with {names} '
                "every tensor between calls is on the host"
            )

    def _wrapped_before_the_end(self) -> list[ConfiguredBackend]:
        return [
            stage for stages in self.stages.values() for stage in _ours(stages[:-1]) if stage.backend.wraps
        ]

    def _mapped(self, change: Callable[[Stage], Stage]) -> Self:
        """Returns the pipeline with each stage changed. Stages that were equal stay so."""
        distinct: list[Stage] = []
        for stage in chain.from_iterable(self.stages.values()):
            if stage not in distinct:
                distinct.append(stage)
        changed = list(map(change, distinct))
        stages = {
            method: [changed[distinct.index(stage)] for stage in each] for method, each in self.stages.items()
        }
        return replace(self, stages=stages)


def _ours(stages: Sequence[Stage]) -> list[ConfiguredBackend]:
    return [stage for stage in stages if isinstance(stage, ConfiguredBackend)]


def _without_compiler(stage: Stage) -> ConfiguredBackend:
    if not isinstance(stage, ConfiguredBackend):
        raise UsageError(f"{type(stage).__name__} cannot partition without compiling: use ptekit.lower")
    members = {"options": stage.backend.options, "build": staticmethod(lambda *_: PreprocessResult())}
    details = type(stage.backend.delegate_id, (Preprocessor,), members)
    return ConfiguredBackend(replace(stage.backend, details=details), stage.options)
