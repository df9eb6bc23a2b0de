"""The `Transform` decorator, and the driver that applies several transforms in turn."""

from collections.abc import Callable, Iterable

from torch.export import ExportedProgram

from ptekit.exir_ext.channels import record_stage
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.functionalize import functionalize
from ptekit.exir_ext.graph.operators import mutates
from ptekit.exir_ext.graph.provenance import describe


class Transform:
    """Decorates a rewrite of a functional graph, so that it can be called on any program."""

    def __init__(self, rewrite: Callable[[Editor], None]) -> None:
        self.rewrite = rewrite
        self.name = rewrite.__name__
        self.__doc__ = rewrite.__doc__

    def __call__(self, program: ExportedProgram) -> ExportedProgram:
        return apply_transforms(program, [self])

    def __repr__(self) -> str:
        return self.name


def apply_transforms(program: ExportedProgram, transforms: Iterable[Transform]) -> ExportedProgram:
    """Functionalizes `program` if need be, rewrites it in place, and recompiles it once."""
    functionalize(program)
    editor = Editor(program)
    try:
        for transform in transforms:
            _apply(editor, transform)
    finally:
        editor.commit()
    return program


def _apply(editor: Editor, transform: Transform) -> None:
    if writer := next(filter(mutates, editor.graph.nodes), None):
        raise PtekitError(
            f"transform {transform.name} needs a functional graph, but {describe(writer)} writes in place. "
            "Run remove_auto_functionalized last."
        )
    try:
        transform.rewrite(editor)
    except PtekitError:
        raise
    except Exception as error:
        raise PtekitError(f"transform {transform.name} failed: {first_line(error)}") from error
    record_stage(transform.name, editor.program)
