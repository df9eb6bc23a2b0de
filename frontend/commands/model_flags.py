"""The MODEL argument and the flags that say how to load it, which several commands share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError

if TYPE_CHECKING:
    from ptekit.frontend.sources.models.loading import LoadedModel

Command = Callable[..., Any]

MODEL_HELP = """MODEL is FILE.pt2, FILE.py:FUNCTION (which returns a module and a tuple of example inputs),
timm:NAME, torchvision:NAME or hf:NAME."""

# PyTorch's name for each spelling of --dtype.
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_DTYPES |= {name: name for name in _DTYPES.values()}

_PARAMETERS = (
    click.argument("model"),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="SHAPE:DTYPE",
        help="One per input: 1x3x224x224:float32, or with ranges, batch=1..16x2..128:int64. "
        "Axes of one name are equal.",
    ),
    click.option("--random-weights", is_flag=True, help="Build a hub model without downloading its weights."),
    click.option(
        "--dtype",
        type=click.Choice(list(_DTYPES)),
        help="Convert a hub model and its inputs. By default, float32.",
    ),
    click.option(
        "--calibrate",
        type=Path,
        metavar="FILE",
        help="Typical inputs, for --quantize and force_fp16: .pt, .npy, .npz, a samples file, "
        "or a folder of photos. With a task, text or recordings too.",
    ),
    click.option(
        "--tokenizer", metavar="NAME", help="With a task: a hub name or a folder, if the model has none."
    ),
)


@dataclass(frozen=True)
class ModelFlags:
    model: str
    inputs: Sequence[str]
    random_weights: bool
    dtype: str | None
    calibrate: Path | None
    tokenizer: str | None

    @property
    def paths(self) -> list[Path]:
        """The files that these flags may name, which no output may replace."""
        python_file, _, _function = self.model.rpartition(":")
        return [Path(self.model), Path(python_file), *filter(None, [self.calibrate])]

    def load_with_calibration(self, *, for_task: bool) -> tuple[LoadedModel, Sequence[Any] | None]:
        """Returns the model and its calibration calls. A bad file or folder shows before any download."""
        from torch.utils._pytree import tree_leaves

        from ptekit.frontend.eager.running import as_module
        from ptekit.frontend.sources.inputs.calibration import load_calibration
        from ptekit.frontend.sources.inputs.datasets import is_photo_or_recording

        if for_task and self.calibrate and (self.calibrate.is_dir() or is_photo_or_recording(self.calibrate)):
            return self.load_model(for_task=True), [self.calibrate]
        if not (self.calibrate and self.calibrate.is_dir()):
            calls = load_calibration(self.calibrate, may_be_text=for_task) if self.calibrate else None
            return self.load_model(for_task=for_task), calls
        from ptekit.frontend.sources.inputs.calibration_photos import calls_on_photos, list_photos

        photos = list_photos(self.calibrate)
        loaded = self.load_model(for_task=False)
        _, example = as_module(loaded.source, loaded.example_inputs)
        is_dynamic = bool(loaded.dynamic_shapes)
        return loaded, calls_on_photos(
            photos, tree_leaves(example), loaded.card.preprocessing, is_dynamic=is_dynamic
        )

    def load_model(self, *, for_task: bool) -> LoadedModel:
        """Loads the model. For a task it is only named, since the task knows which class to load."""
        import torch

        from ptekit.frontend.sources.models.input_specs import parse_inputs
        from ptekit.frontend.sources.models.loading import LoadedModel, load_model
        from ptekit.frontend.sources.models.task_model import TaskModel

        dtype = getattr(torch, _DTYPES[self.dtype]) if self.dtype else None
        pretrained = not self.random_weights
        if for_task:
            if not self.model.startswith("hf:"):
                raise UsageError(
                    f"a task is for a transformers model, as hf:NAME or hf:FOLDER, and not {self.model}"
                )
            if self.inputs:
                raise UsageError("a task chooses its own inputs: leave out --input")
            return LoadedModel(TaskModel(self.model, self.tokenizer, pretrained, dtype or torch.float32))
        if self.tokenizer:
            raise UsageError("--tokenizer is for a task: give --task too")
        announce(f"loading {self.model}")
        return load_model(self.model, parse_inputs(self.inputs), pretrained=pretrained, dtype=dtype)


def takes_model_flags(command: Command) -> Command:
    """Gives a command MODEL and its flags, which reach it together as the argument `source`."""

    @wraps(command)
    def run(**arguments: Any) -> Any:
        source = ModelFlags(**{field.name: arguments.pop(field.name) for field in fields(ModelFlags)})
        return command(source=source, **arguments)

    for parameter in reversed(_PARAMETERS):
        run = parameter(run)
    return run
