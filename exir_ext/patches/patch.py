"""A declared replacement of one attribute of a library."""

import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ptekit.exir_ext.errors import PtekitError


@dataclass(frozen=True)
class Patch:
    """Names an attribute of a library that ptekit replaces while it works, and says why.

    The few workarounds that are no assignment, such as a deferred import, declare one too. They never apply
    it, but the test then watches the source that they rely on.

    Attributes:
        target: the attribute, as `module:name` or `module:Class.name`.
        reason: what would go wrong with the library's own.
        reviewed: a digest of the library's source for the target, as it was when the patch was last read
            against it. A test fails, and prints the new digest, when that source changes.
    """

    target: str
    _: KW_ONLY
    reason: str
    reviewed: str

    @property
    def name(self) -> str:
        """The attribute's own name, without that of its owner."""
        return re.split("[:.]", self.target)[-1]

    def original(self) -> Any:
        """Returns the attribute as the library has it now. Call this before the patch is applied."""
        return getattr(*self.location())

    def location(self) -> tuple[Any, str]:
        """Returns the module or class that has the attribute, and the attribute's name."""
        module, _, path = self.target.partition(":")
        owner_path, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{owner_path}")
            getattr(owner, name)
        except (AttributeError, ImportError) as error:
            library = module.partition(".")[0]
            raise PtekitError(
                f"ptekit does not work with this release of {library}: it has no {self.target}"
            ) from error
        return owner, name

    @contextmanager
    def applied(self, replacement: Any, *, on: object | None = None) -> Iterator[None]:
        """Puts `replacement` in the target's place until the block ends, even if it ends in an error.

        Args:
            replacement: the new value of the attribute.
            on: an object to patch in place of the target's owner, such as one instance of its class.
        """
        # It imports asyncio, which a command that patches nothing should not wait for.
        from unittest import mock

        owner, name = self.location()
        with mock.patch.object(owner if on is None else on, name, replacement):
            yield


@contextmanager
def shadowing_builtin(module: object, name: str, replacement: Any) -> Iterator[None]:
    """Gives one of a library's modules its own meaning of a built-in name, until the block ends."""
    from unittest import mock

    with mock.patch.object(module, name, replacement, create=True):
        yield
