"""What a backend says about one node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    reason: str
    approximations: tuple[str, ...] = ()
    # Exact, but worth knowing, such as a slower route.
    notes: tuple[str, ...] = ()


class Refusal(Exception):
    """Ends a lowering that cannot be right. The message becomes the verdict's reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)
