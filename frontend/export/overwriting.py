"""Keeps an export from replacing a file that holds something else, or that another program needs."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import read_data_file
from ptekit.exir_ext.pte.flatbuffer import Damaged
from ptekit.frontend.files import data_path
from ptekit.frontend.inspection import inspect
from ptekit.frontend.records.contents import ExternalData
from ptekit.frontend.records.manifest import storage
from ptekit.frontend.records.samples import is_sample_key

# The seal of a weights file, and each weight that is keyed by its contents, has a key that ends like this.
_DIGEST = re.compile(r":[0-9a-f]{64}$")


def check_holds_weights(program: Path, data: Path, keys: Collection[str] = ()) -> None:
    """Refuses to replace a file that does not hold weights, such as samples. `keys` are the new file's."""
    if data.is_file() and data.stat().st_size and not _holds_weights(program, data, keys):
        raise UsageError(
            f"cannot write {program}: its weights would replace {data}, which is not a program's weights "
            "file. Move that away, or write to another name"
        )


def check_holds_manifest(program: Path) -> None:
    """Refuses to replace a file that has the manifest's name, and that ptekit did not write."""
    path = data_path(program, storage.SUFFIX)
    if path.is_file() and path.stat().st_size and not storage.holds_manifest(path):
        raise UsageError(
            f"cannot write {program}: its manifest would replace {path}, which is not one of ptekit's. "
            "Move that away, or write to another name"
        )


def check_no_other_program_needs(program: Path, data: Path, keys: Collection[str]) -> None:
    """Refuses to replace weights that another program in the folder needs. `keys` are the new file's."""
    if not data.is_file():
        return
    for other in _programs_that_may_use(data, besides=program):
        needed = _needed_by(other)
        # A copy of this program under another name is served as well by the new file.
        is_a_copy = data_path(other) != data and set(needed.keys) <= set(keys)
        if _is_among(data, needed) and not is_a_copy:
            raise UsageError(
                f"cannot write {program}: its weights would replace {data}, which {other} needs. "
                "Give that program a .ptd of its own name, or write to another name"
            )


def check_samples_spare_weights(program: Path, samples: Path) -> None:
    """Refuses to write the samples of `program` over weights that another program needs."""
    if not samples.is_file():
        return
    for other in _programs_that_may_use(samples, besides=program):
        if _is_among(samples, _needed_by(other)):
            raise UsageError(f"cannot write samples to {samples}: it holds the weights of {other}")


def _is_among(data: Path, needed: ExternalData) -> bool:
    return data.resolve() in {Path(file).resolve() for file in needed.files}


def _holds_weights(program: Path, data: Path, new_keys: Collection[str]) -> bool:
    try:
        keys = read_data_file(data).keys()
    except Damaged:
        # Exporting again is the way to repair a file that was cut short.
        return True
    except UsageError:
        return bool(_needed_by(program).keys)
    if any(map(is_sample_key, keys)):
        return False
    is_ours = any(map(_DIGEST.search, keys))
    return is_ours or keys == set(new_keys) or str(data) in _needed_by(program).files


def _programs_that_may_use(data: Path, besides: Path) -> Iterator[Path]:
    """Yields the programs whose `.ptd` is `data`, by name or through a link, or that have none of their own.

    Saving writes through a link, so the folder that it leads to is searched too.
    """
    for path in dict.fromkeys((data, data.resolve())):
        for other in (path.with_suffix(""), *sorted(path.parent.glob("*.pte"))):
            own = data_path(other)
            if other.resolve() != besides.resolve() and (own.resolve() == data.resolve() or not own.exists()):
                yield other


def _needed_by(program: Path) -> ExternalData:
    try:
        return inspect(program).external_data
    except UsageError:
        return ExternalData(keys=[], files={}, missing=[])
