"""The flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.deferring import defer_inductor
from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.discovery import load_backend

if TYPE_CHECKING:
    from ptekit.frontend.models import Model

Command = Callable[..., Any]

MODEL_HELP = """MODEL is FILE.pt2, FILE.py:FUNCTION (which returns a module and a tuple of example inputs),
timm:NAME, torchvision:NAME or hf:NAME."""

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_DTYPES |= {name: name for name in _DTYPES.values()}


def _together(*flags: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


model_flags = _together(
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
        help="Typical inputs, for --quantize and force_fp16: .pt, .npy, .npz, or a samples file. "
        "With a task, text too.",
    ),
    click.option(
        "--tokenizer", metavar="NAME", help="With a task: a hub name or a folder, if the model has none."
    ),
)
lowering_flags = _together(
    click.option(
        "--backend",
        "backends",
        multiple=True,
        default=["vulkan"],
        show_default=True,
        metavar="NAME",
        help="See `ptekit backends`. Several apply in order.",
    ),
    click.option("--option", "options", multiple=True, metavar="KEY=VALUE", help="An option of the backend."),
    click.option(
        "--io", type=click.Choice(["host", "device"]), default="host", help="Where inputs and outputs live."
    ),
    click.option(
        "--yaml",
        "yamls",
        multiple=True,
        type=Path,
        metavar="FILE",
        help="Your own CPU kernels, as in functions.yaml.",
    ),
    click.option("--quantize", metavar="int8|int4|fp16", help="Store the weights of layers in fewer bits."),
    click.option(
        "--task",
        metavar="NAME",
        help="For an hf: model: text-generation, text2text-generation, automatic-speech-recognition or "
        "feature-extraction.",
    ),
    click.option(
        "--context", type=int, metavar="TOKENS", help="With a task: the most tokens that the file holds."
    ),
    click.option("--require-full", is_flag=True, help="Fail if any operator stays on the CPU."),
)


def read_model(
    model: str,
    inputs: Sequence[str],
    random_weights: bool,
    dtype: str | None = None,
    *,
    for_task: bool = False,
    tokenizer: str | None = None,
) -> Model:
    import torch

    from ptekit.frontend.input_specs import parse_inputs
    from ptekit.frontend.models import Model, load_model
    from ptekit.frontend.tasks.source import Source

    if for_task:
        if not model.startswith("hf:"):
            raise UsageError(f"a task is for a transformers model, as hf:NAME or hf:FOLDER, and not {model}")
        if inputs:
            raise UsageError("a task chooses its own inputs: leave out --input")
        return Model(
            Source(model, tokenizer, not random_weights, getattr(torch, _DTYPES[dtype or "float32"]))
        )
    if tokenizer:
        raise UsageError("--tokenizer is for a task: give --task too")
    announce(f"loading {model}")
    specs = parse_inputs(inputs)
    return load_model(
        model, specs, pretrained=not random_weights, dtype=getattr(torch, _DTYPES[dtype]) if dtype else None
    )


def read_calibration(path: Path | None, *, for_task: bool = False) -> Sequence[Any] | None:
    from ptekit.frontend.calibration_files import load_calibration

    return None if path is None else load_calibration(path, may_be_text=for_task)


def read_options(
    options: Sequence[str], backends: Sequence[str], quantize: str | None = None
) -> dict[str, str]:
    """Checks them too, so that a mistake shows before the model is downloaded."""
    settings: dict[str, str] = {}
    for text in options:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise UsageError(f"cannot read the option {text!r}: write KEY=VALUE")
        if settings.setdefault(key, value) != value:
            raise UsageError(f"option {key} is given twice: separate the items of a list with commas")

    defer_inductor()
    from ptekit.exir_ext.options import parse_for_each
    from ptekit.exir_ext.quantization.recipe import Recipe

    _, rest = Recipe.take_from(quantize, settings)
    parse_for_each([load_backend(name).options for name in backends], rest)
    return settings
