"""Decides which mutated buffers stay inside a delegate, and says what the others cost."""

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
    """The buffers that are held, each with its next value, and each crossing of the others."""
    if not backend.holds_state:
        return {}, ()
    homes = {node: number for number, nodes in enumerate(partitions) for node in nodes}
    changes, specs = updates(program), programs.input_specs(program)
    results = Counter(programs.outputs(program.graph)) - Counter(changes.values())
    # A delegate that yields nothing else would be taken for dead code.
    leaving = {
        node
        for node, home in homes.items()
        if node in results or any(user.op != "output" and homes.get(user) != home for user in node.users)
    }
    productive = {homes[node] for node in leaving}

    def obstacle(buffer: Node, value: Node) -> str | None:
        if outside := [node for node in (*buffer.users, value) if node not in homes]:
            return f"{describe(outside[0])} uses it on the CPU"
        if any(homes[user] != homes[value] for user in buffer.users):
            return "several partitions use it"
        if homes[value] not in productive:
            return "its partition gives no result"
        if is_standard_flow and value in leaving:
            return "its new value is read outside the partition, which only ptekit.lower can arrange"
        return backend.reason_not_to_hold(buffer, options)

    held, transfers = {}, list[Transfer]()
    for buffer, value in changes.items():
        if not (reason := obstacle(buffer, value)):
            held[buffer] = value
            continue
        name, readers = str(specs[buffer].target), {homes[user] for user in buffer.users if user in homes}
        ways = [("cpu", backend.name)] * len(readers) + [(backend.name, "cpu")] * (value in homes)
        cause = f"{name} is state outside the delegate, since {reason}"
        transfers += (Transfer("", name, *way, buffer.meta["val"].nbytes, cause) for way in ways)
    return held, tuple(transfers)
