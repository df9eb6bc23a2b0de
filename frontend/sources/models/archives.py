"""Loads a `.pt2` as data.

`torch.export.load` trusts its file: it unpickles sample inputs, weights and constants, and loads compiled
models. Here a pickle may hold only tensors and containers, and the rest is refused. `archive_text` checks the
graph itself.
"""

import json
import re
import zipfile
from collections import namedtuple
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from io import BytesIO
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, constants
from torch.utils._pytree import (
    SERIALIZED_TYPE_TO_PYTHON_TYPE,
    SUPPORTED_NODES,
    _register_namedtuple,
    tree_unflatten,
)

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.patches import TORCH_LOAD
from ptekit.frontend.records.structure import Structure
from ptekit.frontend.sources.models.archive_text import HoldsCode, check_program
from ptekit.frontend.sources.models.checkpoints import STATE_DICT_ADVICE

# These are the names of the files in an archive from PyTorch 2.7 or earlier.
_EARLIER_VERSION = "version"
_EARLIER_PROGRAM = "serialized_exported_program.json"
_EARLIER_SAMPLES = "serialized_example_inputs.pt"


@dataclass
class _Contents:
    # The JSON of each program.
    programs: list[Any] = field(default_factory=list)
    # The pickled sample inputs of each program.
    samples: list[bytes] = field(default_factory=list)


def load_archive(path: Path) -> ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not an archive from torch.export.save, or it is cut short")
    try:
        # The file is opened once, so it cannot be replaced between the check and the load.
        with path.open("rb") as file:
            contents = _read_contents(file)
            for program in contents.programs:
                check_program(program)
            file.seek(0)
            return _load_checked(file, contents)
    except HoldsCode as error:
        raise UsageError(
            f"cannot load {path} as data: {error}, and that could run code. "
            "Export the model from a FILE.py:FUNCTION, or if you trust the file, "
            "give what torch.export.load returns to ptekit.lower"
        ) from error
    except Exception as error:
        raise UsageError(
            f"cannot load {path} as an exported program: {_diagnose(path) or first_line(error)}"
        ) from error


def _read_contents(file: IO[bytes]) -> _Contents:
    """Reads the programs and sample inputs of an archive, in each layout that PyTorch would try.

    PyTorch tries the current layout and then the earlier one. Each is read here as PyTorch reads it.
    """
    contents = _Contents()
    with zipfile.ZipFile(file) as archive:
        if _EARLIER_VERSION in archive.namelist():
            contents.programs.append(json.loads(archive.read(_EARLIER_PROGRAM)))
            contents.samples.append(archive.read(_EARLIER_SAMPLES))
    file.seek(0)
    try:
        reader = PT2ArchiveReader(file)
    except RuntimeError:
        if contents.programs:
            return contents
        raise
    for name in reader.get_file_names():
        if name.startswith(constants.AOTINDUCTOR_DIR):
            raise HoldsCode("it holds a model that AOTInductor compiled")
        if name.startswith(constants.MODELS_DIR):
            contents.programs.append(json.loads(reader.read_bytes(name)))
        elif name.startswith(constants.SAMPLE_INPUTS_DIR):
            contents.samples.append(reader.read_bytes(name))
        elif name.endswith(constants.CONSTANTS_CONFIG_FILENAME_FORMAT.partition("{}")[2]):
            _check_constants(json.loads(reader.read_bytes(name))["config"])
    return contents


def _check_constants(listed: Mapping[str, Any]) -> None:
    for name, entry in listed.items():
        if not entry["path_name"].startswith(constants.TENSOR_CONSTANT_FILENAME_PREFIX):
            raise HoldsCode(f"its constant {name!r} is a pickled object")


def _load_checked(file: IO[bytes], contents: _Contents) -> ExportedProgram:
    """Loads an archive whose programs have been checked, and unpickles only tensors and containers."""
    named_tuples = {
        name: fields["field_names"]
        for program in contents.programs
        for name, fields in program["graph_module"].get("treespec_namedtuple_fields", {}).items()
    }
    for name, fields in named_tuples.items():
        if name not in SERIALIZED_TYPE_TO_PYTHON_TYPE:
            # The class itself is in a module that only the file names, so it is not imported.
            _register_namedtuple(namedtuple("Record", fields, rename=True), serialized_type_name=name)
    dataclass_types: list[Any] = [kind for kind in SUPPORTED_NODES if is_dataclass(kind)]
    with torch.serialization.safe_globals(dataclass_types):
        unknown = sorted(set(_unknown_globals(contents.samples)))
        if len(unknown) > len(named_tuples):
            raise HoldsCode(f"its sample inputs are a pickle that calls {', '.join(unknown)}")
        tuple_stubs: list[Any] = [(type("Plain", (_PlainTuple,), {}), name) for name in unknown]
        with torch.serialization.safe_globals(tuple_stubs), TORCH_LOAD.applied(_load_tensors):
            program = torch.export.load(file)
    if program.example_inputs is not None:
        program.example_inputs = _rebuilt_example_inputs(program)
    return program


def _unknown_globals(pickles: list[bytes]) -> Iterator[str]:
    """Yields the classes and functions that the pickles name and that PyTorch does not allow."""
    for pickled in filter(None, pickles):
        # Whatever this cannot list, `_load_tensors` refuses.
        with suppress(RuntimeError, UnpicklingError, ValueError):
            yield from torch.serialization.get_unsafe_globals_in_checkpoint(BytesIO(pickled))


class _PlainTuple:
    """A stub for the class of a named tuple in a pickle. It builds a plain tuple."""

    def __new__(cls, *items: object) -> Any:
        return items


def _load_tensors(file: IO[bytes], **_: object) -> Any:
    """Replaces `torch.load`, which PyTorch would call with `weights_only=False`."""
    try:
        return torch.serialization.load(file, weights_only=True)
    except UnpicklingError as error:
        called = re.search(r"GLOBAL (\S+)", str(error))
        what = f"calls {called[1]}" if called else "has more than tensors"
        raise HoldsCode(f"it holds a pickle that {what}") from error


def _rebuilt_example_inputs(program: ExportedProgram) -> Any:
    """Rebuilds the sample inputs with the program's own named tuples and keys, which have been checked."""
    spec = program.call_spec.in_spec
    leaves = Structure.of(spec).leaves(program.example_inputs, "samples")
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor | int | float | str | None):
            raise ValueError(f"a sample input is a {type(leaf).__name__}")
    return tree_unflatten(leaves, spec)


def _diagnose(path: Path) -> str | None:
    """Returns a clearer cause of a failed load than PyTorch's error gives, if one can be found."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            return f"torch.save wrote it. If it is a state dict, {STATE_DICT_ADVICE}, in a FILE.py:FUNCTION"
        name = next(
            name for name in archive.namelist() if re.search(r"models/.*json$|exported_program.json$", name)
        )
        writer = json.loads(archive.read(name)).get("torch_version", "")
        if writer.split(".")[:2] != torch.__version__.split(".")[:2]:
            writer = writer or "of another version"
            return f"torch {writer} wrote it, and this is {torch.__version__}. Export it again"
    return None
