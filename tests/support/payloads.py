"""Lists the Vulkan graphs, GPU calls and CPU kernels of a `.pte`."""

from executorch.exir.schema import KernelCall

from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.payload.deserialize import deserialize
from ptekit.exir_ext.pte.checks import check_at, checks_in
from ptekit.exir_ext.pte.files import PteFile, steps
from ptekit.tests.support.executorch_reader import named_blobs, parse_pte


def vulkan_graphs(buffer):
    file = parse_pte(buffer)
    return [
        deserialize(entry.data, named_blobs(file.named_data)) for entry in file.program.backend_delegate_data
    ]


def gpu_calls(graph):
    """Returns the names of the calls that each inference makes, which excludes weight uploads."""
    return [call.name for call in graph.calls if call.name != PREPACK]


def cpu_kernels(buffer):
    """Returns the name of each CPU call, apart from those that check the inputs."""
    file = PteFile(buffer)
    return [
        plan.operators[step.op_index].name
        for plan in file.program.execution_plan
        for number, step in enumerate(steps(plan))
        if isinstance(step, KernelCall) and not check_at(checks_in(file, plan.name), number)
    ]
