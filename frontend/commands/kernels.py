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

    needs, library = Needs.of_files(programs), KernelLibrary().extended(yamls)
    for_the_model = Needs.of_files(programs, with_checks=False).operators
    served = needs.served_by(library)
    model_calls: list[dict[str, Any]] = []
    check_calls: list[dict[str, Any]] = []
    model_lines: list[str] = []
    check_lines: list[str] = []
    for name, keys in needs.operators.items():
        is_for_checks = name not in for_the_model
        if is_for_checks and is_built_in(name):
            continue
        lines = check_lines if is_for_checks else model_lines
        lines.append(f"{name}{' (built in)' if is_built_in(name) else ''}")
        for key in keys:
            calls = model_calls if key in for_the_model.get(name, ()) else check_calls
            calls.append({"operator": name, "key": key.to_native_string(), "built_in": is_built_in(name)})
            lines.append(f"  {key.to_native_string()}  ({describe_key(key)})")
            if yamls and not is_built_in(name):
                kernel = served[name, key]
                calls[-1]["kernel"] = kernel and kernel.cpp_name
                lines[-1] += f"  -> {calls[-1]['kernel'] or 'MISSING'}"
    lines = model_lines or ["no CPU operators"]
    if check_lines:
        lines += ["for the checks of inputs:", *(f"  {line}" for line in check_lines)]
    lines.append(f"delegates: {', '.join(needs.delegates) or 'none'}")
    data = {"calls": model_calls, "checks": check_calls, "delegates": needs.delegates}

    try:
        if yamls:
            needs.check(library)
    except PtekitError as error:
        return Result(data, "\n".join(lines), failure=error)
    contents = {
        output: needs.selected_operators_yaml(),
        cpp: cpp and registration_source(filter(None, served.values())),
    }
    files = {path: text.encode() for path, text in contents.items() if path and text}
    for path, content in files.items():
        write_atomically(path, content)
    return Result({**data, "files": list(files)}, "\n".join([*lines, *(f"wrote {path}" for path in files)]))
