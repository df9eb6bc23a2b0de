"""The result of `ptekit.inspect`."""

from dataclasses import replace
from typing import Self

from ptekit.frontend.inspection.page import page
from ptekit.frontend.inspection.text import inspection_text
from ptekit.frontend.records.contents import Contents, Method


class Inspection(Contents):
    def text(self, *, calls: bool = False, weights: bool = False) -> str:
        return inspection_text(self, calls, weights)

    def with_times(self, timed: Method) -> Self:
        return replace(self, methods=[timed if each.name == timed.name else each for each in self.methods])

    def html(self) -> str:
        """One page that needs no other file, and has no script."""
        return page(self)

    def __str__(self) -> str:
        return self.text()
