"""What ptekit's BackendDetails classes share, and how they live beside stock's classes of the same name.

ExecuTorch looks a backend up by class name among `BackendDetails.__subclasses__()`, taking the first
match in some places and the last in others. So ours stands at both ends of its namesakes (`claim_name`),
and hands on any partition that a ptekit partitioner did not tag.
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
from ptekit.exir_ext.payload_facts import DeviceNeeds

TAG_PREFIX = "ptekit_"


@dataclass
class Compiled(PreprocessResult):
    """What `build` may return if it has findings for the report."""

    warnings: list[str] = field(default_factory=list)
    needs: DeviceNeeds | None = None
    # About single calls of the partition, for what only compiling shows.
    notes: list[tuple[Node, str]] = field(default_factory=list)


class Preprocessor:
    """Derive from this and from BackendDetails, set `options`, and write `build`."""

    options: ClassVar[type[Options]] = Options
    _stand_in: ClassVar[type | None] = None

    @staticmethod
    def build(program: ExportedProgram, options: Any) -> PreprocessResult:
        """Compiles one partition, in the ATen or the edge dialect. It may change `program`'s graph."""
        raise NotImplementedError

    @classmethod
    def preprocess(cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        if owner := cls._other_owner(edge_program):
            return owner.preprocess(edge_program, compile_specs)
        program = copy_program(edge_program)
        assign_debug_handles(program.graph)
        result = cls.build(program, cls.options.from_compile_specs(compile_specs))
        # The partitioner's report is finished by now.
        for warning in result.warnings if isinstance(result, Compiled) else ():
            warnings.warn(warning, stacklevel=2)
        return result

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        partitions = [(method, program) for method, programs in edge_programs.items() for program in programs]
        owners = [cls._other_owner(program) for _, program in partitions]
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
        if owner := cls._other_owner(edge_program):
            return owner.copy_exported_program_for_preprocess(edge_program, compile_specs)
        # ExecuTorch would copy every weight. `preprocess` copies the graph alone.
        return edge_program

    @classmethod
    def claim_name(cls) -> None:
        """Makes each of ExecuTorch's lookups of this name end here."""
        others = cls._other_classes()
        if not others:
            return
        if cls._stand_in is None:
            inherited = {"options": cls.options, "build": staticmethod(cls.build)}
            cls._stand_in = type(cls.__name__, (Preprocessor, BackendDetails), inherited)
        for namesake in (*others, cls._stand_in):
            # Setting the bases again changes nothing but the class's place: it becomes the last subclass.
            namesake.__bases__ = namesake.__bases__
        namesakes = cls._namesakes()
        if namesakes[0] in others or namesakes[-1] in others:
            raise cls._clash(others)

    @classmethod
    def _namesakes(cls) -> list[Any]:
        return [other for other in BackendDetails.__subclasses__() if other.__name__ == cls.__name__]

    @classmethod
    def _other_classes(cls) -> list[Any]:
        return [other for other in cls._namesakes() if not issubclass(other, Preprocessor)]

    @classmethod
    def _other_owner(cls, program: ExportedProgram) -> Any:
        """The namesake that `program` is meant for, if someone else's partitioner cut it out."""
        others = cls._other_classes()
        tags = (node.meta.get("delegation_tag") for node in program.graph.nodes if node.op == "call_function")
        if not others or all(tag.startswith(TAG_PREFIX) for tag in tags if tag):
            return None
        if len(others) > 1:
            raise cls._clash(others)
        return others[0]

    @classmethod
    def _clash(cls, others: list[Any]) -> PtekitError:
        modules = " and ".join(other.__module__ for other in others)
        return PtekitError(
            f"name clash: ptekit and {modules} each define a backend named {cls.__name__}, and ExecuTorch "
            "finds backends by name. Import only one of them, or use ptekit.lower."
        )
