"""`ptekit manifest`."""

from pathlib import Path

import click

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.json_text import json_text


@click.command()
@click.argument("program", type=Path, metavar="[FILE.pte]", required=False)
@click.option("--schema", "wants_schema", is_flag=True, help="Print the JSON Schema of manifests.")
@prints_result
def manifest(program: Path | None, wants_schema: bool) -> Result:
    """Prints the manifest in FILE.pte, as the export wrote it beside that file. It runs nothing."""
    if wants_schema == (program is not None):
        raise UsageError("give either FILE.pte or --schema")

    from ptekit.exir_ext.pte.files import PteFile
    from ptekit.frontend.records.manifest.schema import manifest_schema
    from ptekit.frontend.records.manifest.storage import manifest_of

    data = manifest_schema() if program is None else manifest_of(PteFile.open(program))
    if data is None:
        raise UsageError(f"{program} has no manifest: export it again, with --task or from a hub's name")
    return Result(data, json_text(data))
