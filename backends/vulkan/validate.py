"""Checks a finished graph against the runtime's contract. The runtime itself would abort, or be wrong."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise, repeat
from typing import Any

from ptekit.backends.vulkan.ir import Call, Graph, State, SymInt, Tensor, Value, Weight
from ptekit.backends.vulkan.ir.storage import TEXTURES
from ptekit.backends.vulkan.kernels import KERNELS, LayoutChoice
from ptekit.backends.vulkan.kernels.kernel import ANY_DTYPE, KnownFault, require_no_fault
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.kernels.registered import REGISTERED
from ptekit.backends.vulkan.kernels.sizes import READ_SIZE
from ptekit.backends.vulkan.passes.memory import lifetimes
from ptekit.backends.vulkan.passes.padding import PaddingTracker
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.sizes import bound
from ptekit.exir_ext.memory import Lifetime
from ptekit.exir_ext.verdict import Refusal, require


class InvalidGraph(PtekitError):
    """A Vulkan graph breaks the runtime's contract."""


@dataclass(frozen=True)
class Violation:
    """One place at which a graph breaks the runtime's contract."""

    text: str
    # Whether the runtime is known to fail. Otherwise the graph only goes beyond what ptekit knows to work, as
    # another exporter's may.
    is_certain: bool
    call: Call | None = None


def validate(graph: Graph, target: Target) -> None:
    """Raises InvalidGraph at the graph's first violation."""
    for violation in violations(graph, target):
        raise InvalidGraph(f"the Vulkan graph breaks the runtime's contract at {violation.text}")


def violations(graph: Graph, target: Target, *, skip_undescribed: bool = False) -> Iterator[Violation]:
    """Yields each violation.

    With `skip_undescribed`, calls that `kernels/` does not cover are let through.
    """
    defined: set[Tensor | SymInt] = set()
    padding = PaddingTracker()

    def check_call(call: Call) -> None:
        require_no_fault(call.name in REGISTERED, "the runtime is not known to have this operator")
        defined.update(state for state in call.written_state() if state not in call.results)
        is_ready = all(isinstance(read, Weight) or read in defined for read in call.reads())
        require_no_fault(is_ready, "it reads a value that nothing has written")
        _define(call.results, defined, target)
        if call.name == READ_SIZE and is_described(call):
            require_no_fault(call.args["x"] in graph.inputs, "only an input can be read as a size")
            KERNELS[call.name].infer(call.args)
        elif is_described(call) or not skip_undescribed:
            _check_values(call)
            _check_layouts(call, target)
            require(not padding.parameter_at_risk(call), "its input's padding may hold an infinity")
            padding.record(call)

    def check_outputs() -> None:
        written = (value in defined for value in graph.outputs if isinstance(value, Value))
        require_no_fault(all(written), "the runtime would leave one unwritten")

    yield from _run_check("its inputs", _define, graph.inputs, defined, target)
    for index, call in enumerate(graph.calls):
        of_call = _run_check(f"call {index}, {call.name}", check_call, call)
        yield from (replace(violation, call=call) for violation in of_call)
        defined.update(call.results)
    yield from _run_check("its outputs", check_outputs)
    yield from _run_check("its memory plan", _check_memory, graph)


def is_described(call: Call) -> bool:
    """Says whether `kernels/` covers a call: its operator, its kinds of argument, its layouts and dtypes."""
    if call.name not in KERNELS:
        return False
    kernel = KERNELS[call.name]
    tensors = [value for value in (*call.reads(), *call.results) if isinstance(value, Tensor)]
    if not all(tensor.layout and tensor.dtype in (*ANY_DTYPE, *kernel.dtypes) for tensor in tensors):
        return False
    # A wrong number of arguments counts as covered, so that it is reported.
    return len(call.args) != len(kernel.parameters) or kernel.admits(call.args)


def _run_check(where: str, check: Callable[..., None], *args: Any) -> Iterator[Violation]:
    try:
        check(*args)
    except Refusal as refusal:
        yield Violation(f"{where}: {refusal}", isinstance(refusal, KnownFault))
    except (ArithmeticError, LookupError, ValueError):
        yield Violation(f"{where}: its arguments make no sense", is_certain=True)


def _define(values: list[Tensor | SymInt], defined: set[Tensor | SymInt], target: Target) -> None:
    """Checks each value that is written, and adds it to `defined`."""
    for value in (value for value in values if isinstance(value, Tensor | SymInt)):
        require(value not in defined or isinstance(value, State), "a value is written twice")
        defined.add(value)
        if isinstance(value, Tensor):
            require(0 not in value.bounds, "a tensor is empty")
            require_no_fault(
                value.layout not in TEXTURES or value.rank <= target.texture_rank,
                f"a tensor of shape {list(value.bounds)} does not fit a texture",
            )
            require(value.rank <= target.buffer_rank, f"a tensor has {value.rank} axes")


def _check_values(call: Call) -> None:
    require(call.name in KERNELS, "the runtime is not known to have this operator")
    inferred = KERNELS[call.name].infer(call.args)
    expected = [
        tuple(map(bound, result)) if isinstance(result, tuple) else bound(result) for result in inferred
    ]
    dtypes = KERNELS[call.name].result_dtypes(call.args)
    allowed = chain([dtypes], ([dtype] for dtype in KERNELS[call.name].other_result_dtypes), repeat(dtypes))
    require(
        all(result.dtype in next(allowed) for result in call.tensor_results), "a result has the wrong dtype"
    )
    declared = [
        result.bounds if isinstance(result, Tensor) else bound(result.size) for result in call.results
    ]
    require(declared == expected, f"its results are declared as {declared}, but come out as {expected}")


def _check_layouts(call: Call, target: Target) -> None:
    kernel = KERNELS[call.name]
    operands = list(kernel.operands(call.args))
    results = call.tensor_results
    read = [(parameter, x.layout) for parameter, x in operands if isinstance(x, Tensor)]
    require(len(read) == len(operands), "a constant is read without being prepacked")
    require(call.name != PREPACK or results[0].memory is None, "a prepacked weight must not share memory")

    def is_followed(option: LayoutChoice) -> bool:
        return all(layout in parameter.layouts(option.read) for parameter, layout in read) and all(
            result.layout is option.written for result in results
        )

    is_known_fault = kernel.faults_on_other_layouts and all(x.dtype.is_floating_point for _, x in operands)
    check = require_no_fault if is_known_fault else require
    check(
        any(map(is_followed, kernel.supported_layouts(call.args, results, target))),
        f"it cannot read {[layout.value for _, layout in read if layout]} "
        f"and write {[result.layout.value for result in results if result.layout]}",
    )


def _check_memory(graph: Graph) -> None:
    users: dict[int, list[Lifetime]] = defaultdict(list)
    for tensor, span in lifetimes(graph).items():
        if tensor.memory is not None:
            users[tensor.memory].append(span)
    for memory, spans in users.items():
        for earlier, later in pairwise(sorted(spans)):
            require_no_fault(
                earlier[1] < later[0],
                f"two tensors are alive in allocation {memory} at call {max(later[0], 0)}",
            )
