"""Reads the names of the events that a runtime built with ET_EVENT_TRACER_ENABLED records."""

import re

from ptekit.exir_ext.payload_facts import DelegateEvent

_ON_THE_HOST = {
    "ETVK_COPY_INPUTS": "copying inputs",
    "ETVK_COPY_OUTPUTS": "copying outputs",
    "ETVK_RESIZE": "resizing",
}
# An event's name is nearly JSON, but it prints arguments such as infinity as C++ does, so it is matched.
_CALL = re.compile(r'\{"operator": \{"name": "([^"]*)", "delegate_node_id": (\d{1,10})')
_SHADER = re.compile(r'"kernel_name": "([^"]*)", "operator_id": (\d{1,10})')


def read_event(name: str) -> DelegateEvent | None:
    """Returns what an event of this name stands for, or None if it is of no interest."""
    if name in _ON_THE_HOST:
        return DelegateEvent(_ON_THE_HOST[name])
    if not (shader := _SHADER.search(name)):
        return None
    # The shaders that transfer inputs and outputs carry the name of whichever call was built before them.
    if re.match(r"(\w+_)?nchw_to_", shader[1]):
        return DelegateEvent("uploading inputs")
    if "_to_nchw" in shader[1]:
        return DelegateEvent("reading outputs back")
    call = _CALL.match(name)
    if call is None:
        return DelegateEvent(shader[1])
    return DelegateEvent(call[1], identifier=int(call[2]), group=int(shader[2]))
