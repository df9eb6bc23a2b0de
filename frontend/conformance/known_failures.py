"""The file that lists the cases which a team knows to be wrong, one name to a line."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.sources.inputs.text import read_text

_HEADER = "# The conformance cases that are known to be wrong, one to a line."
_NAME = re.compile(r"[\w./-]+")
_LONGEST_COMMENT = 120


@dataclass(frozen=True)
class KnownFailures:
    """The file's lines as they are written, so that an update keeps the comments and the order."""

    lines: Sequence[str] = (_HEADER,)

    @classmethod
    def read(cls, path: Path) -> Self:
        # Opening a pipe would wait for ever.
        if not path.is_file():
            cause = "it is not a regular file" if path.exists() else "there is no such file"
            raise UsageError(f"cannot read {path}: {cause}. --update-known-failures writes a new one.")
        try:
            lines = read_text(path).splitlines()
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
        for number, name in enumerate(map(_name_in, lines), start=1):
            if name and not _NAME.fullmatch(name):
                raise UsageError(
                    f"{path}:{number}: cannot read {name[:_LONGEST_COMMENT]!r}: a line has one case's name, "
                    "such as operators/add_dtype, with no wildcard. A comment starts with #."
                )
        return cls(lines)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(_name_in, self.lines))))

    def updated(self, without: Collection[str], adding: Mapping[str, str]) -> str:
        """Returns the text of the file after a change. `adding` has a comment for each new name."""
        kept = [line for line in self.lines if _name_in(line) not in without]
        added = [f"{name}  # {comment[:_LONGEST_COMMENT]}" for name, comment in adding.items()]
        return "".join(f"{line}\n" for line in (*kept, *added))


def _name_in(line: str) -> str:
    return line.partition("#")[0].strip()
