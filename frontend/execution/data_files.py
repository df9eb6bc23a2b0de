"""Finds the `.ptd` that holds a program's weights."""

import os
from pathlib import Path

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import read_data_file
from ptekit.frontend.files import data_path
from ptekit.frontend.records.contents import Contents


def data_file(contents: Contents, given: str | os.PathLike[str] | None) -> Path | None:
    """Returns the file that the user gave, or else the one beside the program, or None if it needs none."""
    needed = contents.external_data
    if given is None and needed.missing:
        given = data_path(Path(contents.file))
        if not given.exists():
            raise UsageError(
                f"{contents.file} needs its weights, and there is no {given}: "
                "put that file there, or name it with --data"
            )
    if given is None:
        if len(needed.files) > 1:
            raise UsageError(
                f"{contents.file} has its weights in several files, and the runtime's Python API takes one"
            )
        return next(map(Path, needed.files), None)
    if lacking := set(needed.keys) - read_data_file(Path(given)).keys():
        raise UsageError(
            f"{given} lacks {len(lacking)} of the weights of {contents.file}: is it from another export?"
        )
    return Path(given)
