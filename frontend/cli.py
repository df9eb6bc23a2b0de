"""The `ptekit` command. Anything that needs torch is imported inside a command, so that help is instant."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any

import click

from ptekit import __version__
from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.frontend.discovery import backend_names, load_backend
from ptekit.frontend.files import check_writable
from ptekit.frontend.progress import announce
from ptekit.frontend.scaffold import scaffold
from ptekit.frontend.terminal import working

# A command's result, as data for --json and as text.
Result = tuple[Any, str]


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ptekit")
def commands() -> None:
    """Turns PyTorch models into ExecuTorch programs (.pte) for GPU backends."""


def prints_result(command: Callable[..., Result]) -> Callable[..., None]:
    """Gives a command --json and --debug, and turns errors into a message and an exit status."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @click.option("--debug", is_flag=True, help="Show tracebacks, and the libraries' warnings.")
    @wraps(command)
    def run(as_json: bool, debug: bool, **arguments: Any) -> None:
        try:
            with working(debug=debug):
                data, text = command(**arguments)
        except PtekitError as error:
            if debug:
                raise
            click.echo(f"error: {error}", err=True)
            if as_json:
                click.echo(json.dumps({"error": str(error)}))
            sys.exit(2 if isinstance(error, UsageError) else 1)
        click.echo(json.dumps(data, indent=2, default=str) if as_json else text)

    return run


@commands.command()
@click.argument("model")
@click.option("-o", "--output", required=True, type=Path, metavar="OUT.pte", help="The file to write.")
@click.option(
    "--backend",
    "backend_list",
    multiple=True,
    default=["vulkan"],
    show_default=True,
    metavar="NAME",
    help="See `ptekit backends`. Several apply in order.",
)
@click.option(
    "--input", "inputs", multiple=True, metavar="SHAPE:DTYPE", help="One per input: 1x3x224x224:float32."
)
@click.option("--option", "options", multiple=True, metavar="KEY=VALUE", help="An option of the backend.")
@click.option(
    "--io", type=click.Choice(["host", "device"]), default="host", help="Where inputs and outputs live."
)
@click.option(
    "--samples", type=Path, metavar="OUT.ptd", help="Also write the example inputs and eager's outputs."
)
@click.option("--random-weights", is_flag=True, help="Build a hub model without downloading its weights.")
@prints_result
def export(
    model: str,
    output: Path,
    backend_list: Sequence[str],
    inputs: Sequence[str],
    options: Sequence[str],
    io: str,
    samples: Path | None,
    random_weights: bool,
) -> Result:
    """Lowers MODEL and writes the program.

    MODEL is FILE.pt2, FILE.py:FUNCTION (which returns a module and a tuple of example inputs),
    timm:NAME, torchvision:NAME or hf:NAME.
    """
    start = time.perf_counter()
    taken = {
        Path(model).resolve(): "the model itself",
        Path(model.rpartition(":")[0]).resolve(): "the model itself",
    }
    for path in filter(None, (output, samples)):
        check_writable(path)
        if path.resolve() in taken:
            raise UsageError(f"{path} is {taken[path.resolve()]}: write to another file")
        taken[path.resolve()] = "the program's file"
    settings = _settings(options)

    from ptekit.exir_ext.options import parse_for_each
    from ptekit.frontend.input_specs import InputSpec
    from ptekit.frontend.lowering import lower
    from ptekit.frontend.models import load_model
    from ptekit.frontend.samples import save_samples

    # A mistake in the options shows before the model is downloaded.
    parse_for_each([load_backend(name).options for name in backend_list], settings)
    announce(f"loading {model}")
    loaded = load_model(model, [InputSpec.parse(text) for text in inputs], pretrained=not random_weights)
    lowered = lower(loaded.source, loaded.example_inputs, backend_list, settings, io=io)
    if random_weights:
        lowered.report.warnings.append("the weights are random")
    announce(f"writing {output}")
    recorded = {"forward": [loaded.run_example()]} if samples else {}
    files = [str(path) for path in lowered.save(output)]
    if samples:
        files.append(str(save_samples(samples, recorded)))

    seconds = time.perf_counter() - start
    data = {"files": files, **lowered.report.as_dict(), "seconds": round(seconds, 2)}
    return data, f"wrote {', '.join(files)}\n{lowered.report}\ntime            {seconds:.1f} s"


@commands.command()
@prints_result
def backends() -> Result:
    """Lists each backend and its options."""
    from ptekit.exir_ext.options import as_text

    data: list[dict[str, Any]] = []
    lines = []
    for name in backend_names():
        try:
            backend = load_backend(name)
        except PtekitError as error:
            data.append({"name": name, "error": str(error)})
            lines.append(f"{name}: unavailable: {error}")
            continue
        options = [
            {"name": option.name, "default": option.default, "description": option.metadata["description"]}
            for option in fields(backend.options)
        ]
        data.append(
            {
                "name": backend.name,
                "delegate_id": backend.delegate_id,
                "summary": backend.summary,
                "options": options,
            }
        )
        lines.append(f"{backend.name}: {backend.summary}")
        for option in options:
            default = (
                f" (default: {as_text(option['default'])})" if option["default"] not in (None, ()) else ""
            )
            lines.append(f"  {option['name']:<22}{option['description']}{default}")
    return data, "\n".join(lines)


@commands.command("new-backend")
@click.argument("name")
@prints_result
def new_backend(name: str) -> Result:
    """Writes backends/NAME/: a working backend to start from. Run it at the root of a checkout."""
    files = [str(path) for path in scaffold(name, Path("backends"))]
    return {"files": files}, "\n".join(
        [*(f"wrote {file}" for file in files), f"try it: tools/bazel test //backends/{name}:all"]
    )


def _settings(options: Sequence[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for text in options:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise UsageError(f"cannot read the option {text!r}: write KEY=VALUE")
        if settings.setdefault(key, value) != value:
            raise UsageError(f"option {key} is given twice: separate the items of a list with commas")
    return settings


def main() -> None:
    commands(prog_name="ptekit")
