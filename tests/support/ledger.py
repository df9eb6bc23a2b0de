"""Checks that the interpreter runs only calls that backends/vulkan/ledger.txt lists as tried."""

from ptekit.backends.vulkan import BACKEND
from ptekit.backends.vulkan.ledger import signature, tried_signatures
from ptekit.backends.vulkan.payload.deserialize import deserialize, is_ours
from ptekit.exir_ext.channels import Channel
from ptekit.exir_ext.pte.files import PteFile

# Receives each program that the real runtime has run.
has_run = Channel()


def signatures(buffer):
    """Returns the ledger signatures of the Vulkan calls in a program."""
    file = PteFile(buffer)
    delegates = (delegate for plan in file.program.execution_plan for delegate in plan.delegates)
    payloads = (file.payload(delegate) for delegate in delegates if delegate.id == BACKEND.delegate_id)
    return {
        signature(call) for payload in filter(is_ours, payloads) for call in deserialize(payload, None).calls
    }


def assert_tried(buffer):
    untried = sorted(signatures(buffer) - tried_signatures())
    assert not untried, (
        "The interpreter cannot vouch for calls that the ledger lacks. Try them on the real runtime, with "
        "`tools/bazel run //tests:write_ledger`:\n" + "\n".join(untried)
    )
