"""The one description of an export, whether it comes from Python, the command line or the Bazel rule.

A field is a parameter of `ptekit.lower` and `ptekit.explain`. If it is declared with `flag`, it is also a
flag of `export`, `explain` and `tune`. Nothing here imports torch, so that help is instant.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import click

import ptekit.backends
from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.tasks import RUNNERS, task_names

if TYPE_CHECKING:
    import torch
    from executorch.exir.backend.partitioner import Partitioner
    from torch.export import ExportedProgram

    from ptekit.frontend.sources.models.descriptions import Description
    from ptekit.frontend.sources.models.task_model import TaskModel

T = TypeVar("T")
AnyPath: TypeAlias = str | os.PathLike[str]
Model: TypeAlias = "torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram] | AnyPath | TaskModel"
BackendChoices: TypeAlias = "str | Partitioner | Sequence[str | Partitioner]"


@dataclass(frozen=True)
class Flag:
    """How the command line gives a field of the request."""

    name: str
    # The keywords of `click.option`.
    settings: Mapping[str, Any]
    # Turns what click has parsed into the field's value.
    parse: Callable[[Any], Any]


def flag(default: T, name: str, *, parse: Callable[[Any], Any] = lambda value: value, **settings: Any) -> T:
    """Declares a field of the request that has a flag. The keywords are those of `click.option`."""
    return field(default=default, metadata={Flag: Flag(name, settings, parse)})


def _parse_options(assignments: Sequence[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for text in assignments:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise UsageError(f"cannot read the option {text!r}: write KEY=VALUE")
        if options.setdefault(key, value) != value:
            raise UsageError(f"option {key} is given twice: separate the items of a list with commas")
    return options


def _as_list(choices: Any) -> list[Any]:
    return list(choices) if isinstance(choices, list | tuple) else [choices]


@dataclass(frozen=True)
class ExportRequest:
    """What to export, and how.

    Args:
        model: a module, an ExportedProgram, or ExportedPrograms by method name. With a task: a
            transformers model, its name on the hub, or its folder.
        example_inputs: for a module, its arguments as a tuple, or its keyword arguments as a dict.
        backend: a name or any ExecuTorch partitioner, or several to apply in order. A dict by method name, or
            an item such as "encoder=xnnpack", gives a method backends of its own.
        options: for the backends given by name; `ptekit backends` lists them.
        dynamic_shapes: for a module, as `torch.export.export` takes them. Each needs an upper bound.
        io: where the inputs and outputs of methods live, "host" or "device".
        constant_methods: values by name, each stored as a method that returns it.
        kernel_yaml: files that declare your own CPU kernels, beside those that ExecuTorch ships.
        require_full: whether an operator that stays on the CPU is an error. No partition is then too small.
        dump: a folder in which to write the graph after each stage, as text.
        quantize: "int8", "int4" or "fp16", for the weights of linear layers, convolutions and embeddings.
            "auto" chooses each layer's precision, within the option `max_loss` on the calibration.
        calibration: typical inputs, each like `example_inputs`, for `quantize` and for `force_fp16`.
            With a task, it may be text, or the paths of photos or recordings.
        task: what a transformers model is to do, such as "text-generation".
        context: with a task, the most tokens that the program holds.
        image_size: with a task on photos, the input's size as `(height, width)` or "480x640", or the range
            of each side as "224..800". By default, it is each size that the model's image processor gives.
        runner: with a task, whose methods the program has, "executorch" or "react-native".
        tokenizer: with a task, a transformers tokenizer, its name or its folder. By default, the model's.
        processor: with a task on photos, a transformers processor, its name or its folder. By default, the
            model's.
        dtype: with "text-generation", what the program computes in, such as `torch.bfloat16`.
        preprocessing: how `ptekit run` prepares a photo: `mean`, `std`, `crop` and `interpolation`.
        labels: the names of the classes, for `ptekit run`.
        weights_file: whether all weights go into a `.ptd`, which `save` writes beside the program.
        description: what the manifest says of a model with no task. The commands give it for a hub's model.
    """

    model: Model
    example_inputs: Any = None
    backend: BackendChoices | Mapping[str, BackendChoices] = flag(
        ptekit.backends.DEFAULT,
        "--backend",
        multiple=True,
        show_default=True,
        metavar="[METHOD=]NAME",
        help="See `ptekit backends`. Several apply in order. With METHOD=, it is for that method alone.",
    )
    options: Mapping[str, Any] | None = flag(
        None,
        "--option",
        parse=_parse_options,
        multiple=True,
        metavar="KEY=VALUE",
        help="An option of the backend.",
    )
    dynamic_shapes: Any = None
    io: str = flag(
        "host", "--io", type=click.Choice(["host", "device"]), help="Where inputs and outputs live."
    )
    constant_methods: Mapping[str, Any] | None = None
    _: KW_ONLY
    kernel_yaml: AnyPath | Sequence[AnyPath] = flag(
        (),
        "--yaml",
        multiple=True,
        type=Path,
        metavar="FILE",
        help="Your own CPU kernels, as in functions.yaml.",
    )
    require_full: bool = flag(
        False, "--require-full", is_flag=True, help="Fail if any operator stays on the CPU."
    )
    dump: AnyPath | None = flag(
        None, "--dump", type=Path, metavar="DIR", help="Also write the graph after each stage, as text."
    )
    quantize: str | None = flag(
        None,
        "--quantize",
        metavar="int8|int4|fp16|auto",
        help="Store the weights of layers in fewer bits. auto chooses for each, within --option max_loss.",
    )
    calibration: Any = None
    task: str | None = flag(
        None, "--task", metavar="NAME", help=f"For an hf: model: {', '.join(task_names())}."
    )
    context: int | None = flag(
        None,
        "--context",
        type=int,
        metavar="TOKENS",
        help="With a task: the most tokens that the file holds.",
    )
    image_size: str | int | tuple[int, int] | None = flag(
        None,
        "--image-size",
        metavar="HxW|MIN..MAX",
        help="With a task on photos: a fixed size, such as 480x640, or the range of each side.",
    )
    runner: str | None = flag(
        None,
        "--runner",
        type=click.Choice(RUNNERS),
        help="With a task: give the methods that this runner calls.",
    )
    tokenizer: Any = None
    processor: Any = None
    dtype: torch.dtype | None = None
    preprocessing: Mapping[str, Any] | None = None
    labels: Sequence[str] | None = None
    weights_file: bool = flag(
        False, "--weights-file", is_flag=True, help="Put the weights in NAME.ptd, beside NAME.pte."
    )
    description: Description | None = None

    def __post_init__(self) -> None:
        # An iterator, such as the result of `Path.glob`, could be read only once.
        if not isinstance(self.kernel_yaml, str | os.PathLike):
            object.__setattr__(self, "kernel_yaml", tuple(self.kernel_yaml or ()))

    @property
    def backends_by_method(self) -> dict[str | None, list[Any]]:
        """The backends of each method that has its own, and under None those of all other methods."""
        chosen: dict[str | None, list[Any]] = {}
        if isinstance(self.backend, Mapping):
            chosen = {method: _as_list(choices) for method, choices in self.backend.items()}
        else:
            for choice in _as_list(self.backend):
                if isinstance(choice, str) and "=" in choice:
                    method, _, name = choice.rpartition("=")
                    chosen.setdefault(method.strip(), []).append(name.strip())
                else:
                    chosen.setdefault(None, []).append(choice)
        if not chosen or not all(chosen.values()):
            raise UsageError("the list of backends is empty")
        chosen.setdefault(None, [ptekit.backends.DEFAULT])
        return chosen

    @property
    def backends(self) -> list[Any]:
        """The backends of all methods, each once."""
        choices = [choice for listed in self.backends_by_method.values() for choice in listed]
        return [choice for number, choice in enumerate(choices) if choice not in choices[:number]]

    @property
    def kernel_files(self) -> list[AnyPath]:
        """The paths in `kernel_yaml` as a list, however many were given."""
        if isinstance(self.kernel_yaml, str | os.PathLike):
            return [self.kernel_yaml]
        return list(self.kernel_yaml)
