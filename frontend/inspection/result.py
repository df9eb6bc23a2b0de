"""The result of `ptekit.inspect`."""

from dataclasses import replace
from typing import Self

from ptekit.frontend.inspection.page import page
from ptekit.frontend.inspection.text import inspection_text
from ptekit.frontend.records.contents import Contents, Method


class Inspection(Contents):
    """The contents of a file, which can be shown as text or as an HTML page."""

    def text(self, *, calls: bool = False, weights: bool = False) -> str:
        """Returns what `ptekit inspect` prints. The flags list every call and every weight."""
        return inspection_text(self, lists_calls=calls, lists_weights=weights)

    def with_times(self, timed: Method) -> Self:
        """Returns a copy in which a method with timed steps replaces the method of the same name."""
        methods = [timed if method.name == timed.name else method for method in self.methods]
        return replace(self, methods=methods)

    def html(self) -> str:
        """Returns one page that needs no other file, and has no script."""
        return page(self)

    def __str__(self) -> str:
        return self.text()
