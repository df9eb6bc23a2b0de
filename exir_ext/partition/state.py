"""Decides which mutated buffers stay inside a delegate, and lists the transfers that the others cause."""

from collections import Counter

from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.backend import Backend
from ptekit.exir_ext.device import Transfer
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.graph.state import updates
from ptekit.exir_ext.options import Options


def divide_state(
    program: ExportedProgram,
    partitions: list[list[Node]],
    backend: Backend,
    options: Options,
    *,
    is_standard_flow: bool,
) -> tuple[dict[Node, Node], tuple[Transfer, ...]]:
    """Returns the buffers that delegates hold, each with its next value, and the other buffers' transfers."""
    if not backend.holds_state:
        return {}, ()
    partition_of = {node: number for number, nodes in enumerate(partitions) for node in nodes}
    changes = updates(program)
    specs = programs.input_specs(program)
    user_outputs = Counter(programs.outputs(program.graph)) - Counter(changes.values())

    def is_used_outside(node: Node) -> bool:
        calls = (user for user in node.users if user.op != "output")
        return node in user_outputs or any(partition_of.get(call) != partition_of[node] for call in calls)

    leaving = set(filter(is_used_outside, partition_of))
    # A delegate that has no result but the update of its state would be dropped as dead code.
    partitions_with_results = {partition_of[node] for node in leaving}

    def reason_not_to_hold(buffer: Node, value: Node) -> str | None:
        if outside := [node for node in (*buffer.users, value) if node not in partition_of]:
            return f"{describe(outside[0])} uses it on the CPU"
        if any(partition_of[user] != partition_of[value] for user in buffer.users):
            return "several partitions use it"
        if partition_of[value] not in partitions_with_results:
            return "its partition gives no result"
        if is_standard_flow and value in leaving:
            return "its new value is read outside the partition, which only ptekit.lower can arrange"
        return backend.reason_not_to_hold(buffer, options)

    held = {}
    transfers = []
    for buffer, value in changes.items():
        reason = reason_not_to_hold(buffer, value)
        if not reason:
            held[buffer] = value
            continue
        using_partitions = {partition_of[user] for user in buffer.users if user in partition_of}
        directions = [("cpu", backend.name)] * len(using_partitions)
        if value in partition_of:
            directions.append((backend.name, "cpu"))
        name = str(specs[buffer].target)
        cause = f"{name} is state outside the delegate, since {reason}"
        for source, destination in directions:
            # The report fills in the method's name.
            transfers.append(Transfer("", name, source, destination, buffer.meta["val"].nbytes, cause))
    return held, tuple(transfers)
