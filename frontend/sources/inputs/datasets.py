"""Lists the inputs in the user's data: text files, photos, recordings, arrays, and folders of them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.formatting import counted
from ptekit.frontend.sources.inputs.text import read_text


class Kind(Enum):
    """A kind of data. The value is its name in messages."""

    TEXT = "text"
    PHOTO = "photos"
    RECORDING = "recordings"
    ARRAYS = "arrays"


_SUFFIXES = {
    Kind.TEXT: "txt text",
    Kind.PHOTO: "jpg jpeg jpe jfif png webp heic heif avif bmp gif tif tiff ppm pgm pbm jp2",
    Kind.RECORDING: "wav mp3 m4a mp4 aac flac ogg oga opus webm aif aiff caf wma amr 3gp au sph mka mkv mov",
    Kind.ARRAYS: "npy npz ptd pt pth",
}
_KIND_BY_SUFFIX = {f".{suffix}": kind for kind, names in _SUFFIXES.items() for suffix in names.split()}
# In a folder, these are more likely to be weights than inputs.
_ONLY_IF_NAMED = (".ptd", ".pt", ".pth")
# Read line by line, these would give their markup to the model.
_DOCUMENTS = (".csv", ".tsv", ".json", ".jsonl", ".xml", ".html", ".rtf", ".pdf", ".docx", ".xlsx")
_TAB_SEPARATED = ".tsv"


@dataclass(frozen=True)
class Item:
    """One text, photo or recording, or arrays for one or more calls."""

    # It says where the item is, as in "texts.txt:3".
    name: str
    kind: Kind
    # This is a text, a prompt with its passages, the path of any other file, or the caller's tensors.
    value: Any


@dataclass
class Dataset:
    items: list[Item] = field(default_factory=list)
    # The visible files in folders that are not of the model's kind.
    skipped: list[Path] = field(default_factory=list)


def read_dataset(data: Any, kinds: Sequence[Kind], *, has_passages: bool = False) -> Dataset:
    """Lists the items of a path, or of a list of paths, texts or calls.

    `kinds` are those that the model takes. A file whose name does not show its kind is taken for the first.
    With `has_passages`, a text may come with further ones: after tabs in a line, or in a tuple in a list.
    """
    if isinstance(data, str):
        data = Path(data)
    is_single = isinstance(data, os.PathLike | Mapping | torch.Tensor | np.ndarray)
    if not (is_single or isinstance(data, Iterable)):
        raise UsageError(f"the data must be a path or a list, not a {type(data).__name__}")
    dataset = Dataset()
    for number, entry in enumerate([data] if is_single else data):
        if _is_path(entry, kinds):
            _add_path(Path(entry), kinds, dataset, has_passages)
            continue
        if has_passages and (isinstance(entry, str) or is_text_with_passages(entry)):
            texts = split_passages(entry) if isinstance(entry, str) else tuple(entry)
            dataset.items.append(Item(f"input {number}", Kind.TEXT, texts))
            continue
        item = Item(f"input {number}", Kind.TEXT if isinstance(entry, str) else Kind.ARRAYS, entry)
        _require_kind(item.name, item.kind, kinds)
        dataset.items.append(item)
    if not dataset.items:
        raise UsageError("the data has no inputs")
    return dataset


def split_passages(line: str) -> tuple[str, ...]:
    """Returns the prompt of a line, and then the passages that follow it, each after a tab."""
    return tuple(text.strip() for text in line.strip().split("\t"))


def is_text_with_passages(entry: Any) -> bool:
    return isinstance(entry, tuple | list) and bool(entry) and all(isinstance(text, str) for text in entry)


def is_photo_or_recording(path: Path) -> bool:
    return _KIND_BY_SUFFIX.get(path.suffix.lower()) in (Kind.PHOTO, Kind.RECORDING)


def require_exists(path: Path) -> None:
    if not os.path.exists(path):
        raise UsageError(f"there is no file or folder {path}")


def _is_path(entry: Any, kinds: Sequence[Kind]) -> bool:
    """Says whether an entry of a list names a file. For a model of text, a string may be a text instead."""
    if not (isinstance(entry, str) and Kind.TEXT in kinds):
        return isinstance(entry, str | os.PathLike)
    has_suffix = Path(entry).suffix.lower() in (*_KIND_BY_SUFFIX, _TAB_SEPARATED)
    if os.path.exists(entry):
        return has_suffix or os.sep in entry
    return has_suffix and " " not in entry


def _add_path(path: Path, kinds: Sequence[Kind], dataset: Dataset, has_passages: bool) -> None:
    require_exists(path)
    if path.is_dir():
        kind, files, others = _files_of_one_kind(path, kinds)
        dataset.skipped += others
    else:
        kind = _KIND_BY_SUFFIX.get(path.suffix.lower(), kinds[0])
        _require_kind(str(path), kind, kinds)
        files = [path]
    if kind is not Kind.TEXT:
        dataset.items += [Item(str(file), kind, file) for file in files]
        return
    lines = [line for file in files for line in _lines(file, has_passages)]
    if not lines:
        raise UsageError(f"{path} holds no text: give one input a line")
    dataset.items += lines


def _require_kind(name: str, kind: Kind, kinds: Sequence[Kind]) -> None:
    if kind not in kinds:
        raise UsageError(
            f"{name} is the wrong kind of data: the model takes {_named(kinds)}, not {kind.value}"
        )


def _files_of_one_kind(folder: Path, kinds: Sequence[Kind]) -> tuple[Kind, list[Path], list[Path]]:
    """Returns the first of the kinds that a folder holds, the files of that kind, and all other files."""
    files = list(_visible_files(folder))
    for kind in kinds:
        suffixes = {suffix for suffix, its_kind in _KIND_BY_SUFFIX.items() if its_kind is kind}
        suffixes -= set(_ONLY_IF_NAMED)
        if chosen := [file for file in files if file.suffix.lower() in suffixes]:
            return kind, chosen, [file for file in files if file.suffix.lower() not in suffixes]
    others = f", only {counted(len(files), 'other file')} such as {files[0].name}" if files else ""
    raise UsageError(f"the folder {folder} holds no {_named(kinds)}{others}")


def _visible_files(folder: Path, parents: Sequence[Path] = ()) -> Iterator[Path]:
    """Yields the files in a folder and its subfolders by name, without those that a file manager hides."""
    if folder.resolve() in parents:
        # A link has led back to a folder that is being listed.
        return
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"cannot list {folder}: {error.strerror}") from error
    for path in paths:
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _visible_files(path, [*parents, folder.resolve()])
        else:
            yield path


def _lines(path: Path, has_passages: bool) -> list[Item]:
    """Returns the lines of a text file that are not blank, without the spaces around them."""
    suffix = path.suffix.lower()
    if suffix in _DOCUMENTS and not (has_passages and suffix == _TAB_SEPARATED):
        tabs = ", with a tab before each passage" if has_passages else ""
        raise UsageError(f"{path} is not plain text: save its texts in a .txt file, one a line{tabs}")
    try:
        lines = [line.strip() for line in read_text(path).split("\n")]
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path} as text: {error}") from error
    return [
        Item(f"{path}:{number}", Kind.TEXT, split_passages(line) if has_passages else line)
        for number, line in enumerate(lines, start=1)
        if line
    ]


def _named(kinds: Sequence[Kind]) -> str:
    return " or ".join(kind.value for kind in kinds)
