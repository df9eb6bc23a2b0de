import time
from collections.abc import Sequence
from pathlib import Path

import click

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.discovery import load_backend
from ptekit.frontend.files import check_outputs
from ptekit.frontend.progress import announce


@click.command()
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
@click.option(
    "--yaml",
    "yamls",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="Your own CPU kernels, as in functions.yaml.",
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
    yamls: Sequence[Path],
    random_weights: bool,
) -> Result:
    """Lowers MODEL and writes the program.

    MODEL is FILE.pt2, FILE.py:FUNCTION (which returns a module and a tuple of example inputs),
    timm:NAME, torchvision:NAME or hf:NAME.
    """
    start = time.perf_counter()
    check_outputs([output, samples], inputs=[Path(model), Path(model.rpartition(":")[0]), *yamls])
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
    lowered = lower(
        loaded.source,
        loaded.example_inputs,
        backend_list,
        settings,
        loaded.dynamic_shapes,
        io=io,
        kernel_yaml=yamls,
    )
    if random_weights:
        lowered.report.warnings.append("the weights are random")
    announce(f"writing {output}")
    recorded = {"forward": [loaded.run_example()]} if samples else {}
    files = [str(path) for path in lowered.save(output)]
    if samples:
        files.append(str(save_samples(samples, recorded)))

    seconds = time.perf_counter() - start
    data = {"files": files, **lowered.report.as_dict(), "seconds": round(seconds, 2)}
    return Result(data, f"wrote {', '.join(files)}\n{lowered.report}\ntime            {seconds:.1f} s")


def _settings(options: Sequence[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for text in options:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise UsageError(f"cannot read the option {text!r}: write KEY=VALUE")
        if settings.setdefault(key, value) != value:
            raise UsageError(f"option {key} is given twice: separate the items of a list with commas")
    return settings
