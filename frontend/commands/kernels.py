"""`ptekit kernels`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.files import check_outputs, write_atomically


@click.command()
@click.argument("programs", nargs=-1, required=True, type=Path, metavar="FILE.pte...")
@click.option(
    "--yaml",
    "yamls",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="Kernels, as in functions.yaml. Repeatable.",
)
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write a selected_operators.yaml.")
@click.option("--cpp", type=Path, metavar="FILE", help="Write C++ that registers only the kernels needed.")
@prints_result
def kernels(programs: Sequence[Path], yamls: Sequence[Path], output: Path | None, cpp: Path | None) -> Result:
    """Lists the CPU kernels and the delegates that programs need.

    With --yaml, it names the kernel that serves each call, and fails if there is none.
    """
    if cpp and not yamls:
        raise UsageError("--cpp needs --yaml, which says what kernels there are")
    check_outputs([output, cpp], inputs=[*programs, *yamls])

    from ptekit.exir_ext.kernels import KernelLibrary, Needs
    from ptekit.exir_ext.kernels.needs import describe_key, is_built_in
    from ptekit.exir_ext.kernels.registration import registration_source

    needs = Needs.of_files(programs)
    library = KernelLibrary().extended(yamls)
    # The calls that the model itself makes are listed apart from those that only check its inputs.
    model_keys = Needs.of_files(programs, with_checks=False).operators
    served = needs.served_by(library)
    model_calls: list[dict[str, Any]] = []
    check_calls: list[dict[str, Any]] = []
    model_lines: list[str] = []
    check_lines: list[str] = []
    for name, keys in needs.operators.items():
        is_only_for_checks = name not in model_keys
        built_in = is_built_in(name)
        if is_only_for_checks and built_in:
            continue
        lines = check_lines if is_only_for_checks else model_lines
        lines.append(f"{name} (built in)" if built_in else name)
        for key in keys:
            call: dict[str, Any] = {"operator": name, "key": key.to_native_string(), "built_in": built_in}
            line = f"  {key.to_native_string()}  ({describe_key(key)})"
            if yamls and not built_in:
                kernel = served[name, key]
                call["kernel"] = kernel.cpp_name if kernel else None
                line += f"  -> {call['kernel'] or 'MISSING'}"
            calls = model_calls if key in model_keys.get(name, ()) else check_calls
            calls.append(call)
            lines.append(line)
    lines = model_lines or ["no CPU operators"]
    if check_lines:
        lines += ["for the checks of inputs:", *(f"  {line}" for line in check_lines)]
    lines.append(f"delegates: {', '.join(needs.delegates) or 'none'}")
    data = {"calls": model_calls, "checks": check_calls, "delegates": needs.delegates}

    if yamls:
        try:
            needs.check(library)
        except PtekitError as error:
            return Result(data, "\n".join(lines), failure=error)
    files = {}
    if output:
        files[output] = needs.selected_operators_yaml()
    if cpp:
        files[cpp] = registration_source(filter(None, served.values()))
    for path, text in files.items():
        write_atomically(path, text.encode())
        lines.append(f"wrote {path}")
    return Result({**data, "files": list(files)}, "\n".join(lines))
