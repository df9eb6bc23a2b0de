"""Checks a finished graph against the runtime's contract. The runtime itself would abort, or be wrong."""

from collections import defaultdict
from itertools import pairwise

from ptekit.backends.vulkan.graph import Call, Constant, Extents, Graph, SymInt, Tensor, fits
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.memory import Lifetime, lifetimes
from ptekit.backends.vulkan.padding import PaddingTracker
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.sizes import bound
from ptekit.exir_ext.verdict import Refusal, require


class InvalidGraph(PtekitError):
    """A Vulkan graph breaks the runtime's contract."""


def validate(graph: Graph, limits: Extents) -> None:
    where = "its inputs"
    try:
        defined: set[Tensor | SymInt] = set()
        _define(graph.inputs, defined, limits)
        padding = PaddingTracker()
        for index, call in enumerate(graph.calls):
            where = f"call {index}, {call.name}"
            _check_values(call, defined)
            _define(call.results, defined, limits)
            _check_layouts(call, limits)
            require(not padding.endangers(call), "its input's padding may hold an infinity")
            padding.record(call)
        where = "its outputs"
        require(defined.issuperset(graph.outputs), "the runtime would leave one unwritten")
        where = "its memory plan"
        _check_memory(graph)
    except Refusal as fault:
        raise InvalidGraph(f"the Vulkan graph breaks the runtime's contract at {where}: {fault}") from None


def _define(values: list[Tensor | SymInt], defined: set[Tensor | SymInt], limits: Extents) -> None:
    for value in values:
        require(value not in defined, "a value is written twice")
        defined.add(value)
        if isinstance(value, Tensor):
            require(0 not in value.bounds, "a tensor is empty")
            require(
                value.layout and fits(value, value.layout, limits),
                f"a tensor of shape {list(value.bounds)} does not fit its storage",
            )


def _check_values(call: Call, defined: set[Tensor | SymInt]) -> None:
    require(call.name in KERNELS, "the runtime is not known to have this operator")
    inferred = KERNELS[call.name].infer(call.args)
    require(
        all(isinstance(read, Constant) or read in defined for read in call.reads()),
        "it reads a value that nothing has written",
    )
    expected = [
        tuple(map(bound, result)) if isinstance(result, tuple) else bound(result)
        for result in (inferred if isinstance(inferred, list) else [inferred])
    ]
    dtypes = KERNELS[call.name].result_dtypes(call.args)
    require(
        all(result.dtype in dtypes for result in call.results if isinstance(result, Tensor)),
        "a result has the wrong dtype",
    )
    declared = [
        result.bounds if isinstance(result, Tensor) else bound(result.size) for result in call.results
    ]
    require(declared == expected, f"its results are declared as {declared}, but come out as {expected}")


def _check_layouts(call: Call, limits: Extents) -> None:
    kernel = KERNELS[call.name]
    operands = list(kernel.operands(call.args))
    results = [result for result in call.results if isinstance(result, Tensor)]
    read = [operand.layout for operand in operands if isinstance(operand, Tensor)]
    require(len(read) == len(operands), "a constant is read without being prepacked")
    require(call.name != PREPACK or results[0].memory is None, "a prepacked weight must not share memory")
    written = [result.layout for result in results]
    require(
        any(
            set(read) <= {takes} and set(written) <= {gives}
            for takes, gives in kernel.options(call.args, results, limits)
        ),
        f"it cannot read {[layout.value for layout in read if layout]} "
        f"and write {[layout.value for layout in written if layout]}",
    )


def _check_memory(graph: Graph) -> None:
    users: dict[int, list[Lifetime]] = defaultdict(list)
    for tensor, span in lifetimes(graph).items():
        if tensor.memory is not None:
            users[tensor.memory].append(span)
    for memory, spans in users.items():
        for earlier, later in pairwise(sorted(spans)):
            require(
                earlier[1] < later[0],
                f"two tensors are alive in allocation {memory} at call {max(later[0], 0)}",
            )
