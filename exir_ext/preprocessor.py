"""The base of ptekit's BackendDetails classes, which lets them coexist with ExecuTorch's of the same name.

ExecuTorch looks a backend up by class name among `BackendDetails.__subclasses__()`, taking the first match in
some places and the last in others. So `claim_name` makes ptekit's class both the first and the last of that
name, and that class forwards any partition that a ptekit partitioner did not tag.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any, ClassVar

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.programs import copy_program
from ptekit.exir_ext.graph.provenance import assign_debug_handles
from ptekit.exir_ext.graph.state import name_state
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.patches.backend_lookup import make_last_subclass
from ptekit.exir_ext.payload_facts import DeviceNeeds

# Every delegation tag that a ptekit partitioner writes starts with this.
TAG_PREFIX = "ptekit_"


@dataclass
class Compiled(PreprocessResult):
    """A PreprocessResult with findings for the report. `build` may return either class."""

    # Warnings about the partition as a whole.
    warnings: list[str] = field(default_factory=list)
    # What the compiled delegate needs of a GPU.
    needs: DeviceNeeds | None = None
    # Notes on single calls of the partition, for facts that only compiling reveals.
    notes: list[tuple[Node, str]] = field(default_factory=list)
    # The layers whose quantized weights have their scales stored in fp16.
    with_fp16_scales: list[Node] = field(default_factory=list)


class Preprocessor:
    """Compiles a backend's partitions.

    A backend derives a class from this one and from BackendDetails, sets `options`, and implements `build`.
    """

    options: ClassVar[type[Options]] = Options
    # A second class with the same name and `build`, which is the last match while this class is the first.
    _proxy: ClassVar[type | None] = None

    @staticmethod
    def build(program: ExportedProgram, options: Any) -> PreprocessResult:
        """Compiles one partition, in the ATen or the edge dialect. It may change `program`'s graph."""
        raise NotImplementedError

    @classmethod
    def preprocess(cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        """Compiles one partition for ExecuTorch's own lowering flow."""
        if owner := cls._foreign_owner(edge_program):
            return owner.preprocess(edge_program, compile_specs)
        program = copy_program(edge_program)
        assign_debug_handles(program.graph)
        result = cls.build(program, cls.options.from_compile_specs(compile_specs))
        if isinstance(result, Compiled):
            # The partitioner's report is already finished, so these become Python warnings.
            for warning in result.warnings:
                warnings.warn(warning, stacklevel=2)
        return result

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        """Compiles the partitions of several methods, after naming the state that the methods share."""
        partitions = [(method, program) for method, programs in edge_programs.items() for program in programs]
        owners = [cls._foreign_owner(program) for _, program in partitions]
        if owners and all(owners):
            return owners[0].preprocess_multimethod(edge_programs, compile_specs)
        name_state(partitions)
        return {
            method: list(map(cls.preprocess, programs, compile_specs[method]))
            for method, programs in edge_programs.items()
        }

    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        if owner := cls._foreign_owner(edge_program):
            return owner.copy_exported_program_for_preprocess(edge_program, compile_specs)
        # ExecuTorch would copy every weight. `preprocess` copies the graph alone.
        return edge_program

    @classmethod
    def claim_name(cls) -> None:
        """Makes each of ExecuTorch's lookups of this class's name find ptekit's backend."""
        foreign = cls._foreign_classes()
        if not foreign:
            return
        if cls._proxy is None:
            inherited = {"options": cls.options, "build": staticmethod(cls.build)}
            cls._proxy = type(cls.__name__, (Preprocessor, BackendDetails), inherited)
        for backend_class in (*foreign, cls._proxy):
            make_last_subclass(backend_class)
        same_named = cls._same_named_classes()
        if same_named[0] in foreign or same_named[-1] in foreign:
            raise cls._name_clash(foreign)

    @classmethod
    def _same_named_classes(cls) -> list[Any]:
        return [other for other in BackendDetails.__subclasses__() if other.__name__ == cls.__name__]

    @classmethod
    def _foreign_classes(cls) -> list[Any]:
        """Returns the backends of the same name that are not ptekit's."""
        return [other for other in cls._same_named_classes() if not issubclass(other, Preprocessor)]

    @classmethod
    def _foreign_owner(cls, program: ExportedProgram) -> Any:
        """Returns the foreign backend that a partition is meant for, or None if ptekit tagged it."""
        foreign = cls._foreign_classes()
        tags = (node.meta.get("delegation_tag") for node in program.graph.nodes if node.op == "call_function")
        if not foreign or all(tag.startswith(TAG_PREFIX) for tag in tags if tag):
            return None
        if len(foreign) > 1:
            raise cls._name_clash(foreign)
        return foreign[0]

    @classmethod
    def _name_clash(cls, foreign: list[Any]) -> PtekitError:
        modules = " and ".join(other.__module__ for other in foreign)
        return PtekitError(
            f"name clash: ptekit and {modules} each define a backend named {cls.__name__}, and ExecuTorch "
            "finds backends by name. Import only one of them, or use ptekit.lower."
        )
