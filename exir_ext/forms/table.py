from collections.abc import Callable
from typing import Any, TypeVar

Form = TypeVar("Form", bound=Callable[..., Any])

FORMS: dict[Any, Callable[..., Any]] = {}
# Of the tensors that a form makes by setting every element against every other.
MOST_PAIRS = 2**24


def form_of(*ops: Any) -> Callable[[Form], Form]:
    """A form takes the operator's arguments, and asserts whatever it needs of them."""

    def register(form: Form) -> Form:
        FORMS.update(dict.fromkeys(ops, form))
        return form

    return register
