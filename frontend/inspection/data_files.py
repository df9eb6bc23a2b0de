"""Looks beside a program for the `.ptd` files that hold its weights. A program does not name them."""

from pathlib import Path

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import read_data_file
from ptekit.exir_ext.pte.weights import has_seal
from ptekit.frontend.files import data_path
from ptekit.frontend.records.contents import ExternalData


def find_external_data(program: Path, keys: list[str]) -> tuple[ExternalData, dict[str, int]]:
    """Finds the files that hold these keys. Also returns the size of each blob, by its key."""
    sizes_by_file = {}
    damage = None
    for path in _candidates(program, keys):
        try:
            blobs = read_data_file(path)
        except UsageError as error:
            if path == data_path(program):
                damage = str(error)
            continue
        sizes_by_file[path] = {key: len(blobs[key]) for key in keys if key in blobs}
        if len(sizes_by_file[path]) == len(keys):
            # Another export's file may have some of the same weights, and is not needed for them.
            sizes_by_file = {path: sizes_by_file[path]}
            break

    sizes: dict[str, int] = {}
    bytes_by_file = {}
    for path, held in sizes_by_file.items():
        # A sealed file is of use only whole.
        is_of_use = len(held) == len(keys) or not has_seal(keys)
        if is_of_use and (new_keys := held.keys() - sizes.keys()):
            bytes_by_file[str(path)] = sum(held[key] for key in new_keys)
            sizes |= held
    missing = [key for key in keys if key not in sizes]
    return ExternalData(keys, bytes_by_file, missing, damage if missing else None), sizes


def _candidates(program: Path, keys: list[str]) -> list[Path]:
    """Returns the file of the program's name, if there is one, and then the others beside it."""
    if not keys:
        return []
    own = [path for path in [data_path(program)] if path.exists()]
    # An app would load that file, so a right one under another name must not hide that it is wrong.
    if own and has_seal(keys):
        return own
    return list(dict.fromkeys([*own, *sorted(program.parent.glob("*.ptd"))]))
