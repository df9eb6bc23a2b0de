"""Reads the names of the events that a runtime built with ET_EVENT_TRACER_ENABLED records."""

import re

from ptekit.exir_ext.payload_facts import DelegateEvent

_ON_THE_HOST = {
    "ETVK_COPY_INPUTS": "copying inputs",
    "ETVK_COPY_OUTPUTS": "copying outputs",
    "ETVK_RESIZE": "resizing",
}
# A name is nearly JSON, but it prints arguments such as infinity as C++ does.
_CALL = re.compile(r'\{"operator": \{"name": "([^"]*)", "delegate_node_id": (\d{1,10})')
_SHADER = re.compile(r'"kernel_name": "([^"]*)", "operator_id": (\d{1,10})')


def read_event(name: str) -> DelegateEvent | None:
    if name in _ON_THE_HOST:
        return DelegateEvent(_ON_THE_HOST[name])
    if not (shader := _SHADER.search(name)):
        return None
    # These carry the name of whichever call was built before them.
    if re.match(r"(\w+_)?nchw_to_", shader[1]):
        return DelegateEvent("uploading inputs")
    if "_to_nchw" in shader[1]:
        return DelegateEvent("reading outputs back")
    call = _CALL.match(name)
    return DelegateEvent(call[1], int(call[2]), int(shader[2])) if call else DelegateEvent(shader[1])
