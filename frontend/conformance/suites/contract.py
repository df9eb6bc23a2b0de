"""What users may expect of any backend, through `ptekit.lower` and through both of ExecuTorch's flows."""

import copy
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from executorch.exir import schema, to_edge
from executorch.exir.backend.compile_spec_schema import CompileSpec

import ptekit.backends
from ptekit.exir_ext.child_processes import run_child
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.pte.files import PteFile, steps
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.frontend.conformance.checker import Checker
from ptekit.frontend.conformance.outcomes import Fault, wrong
from ptekit.frontend.conformance.suites.probe import BLOCKED_OPERATOR, FLOWS, Probe, digests

# Raises NotRight if the backend breaks one clause of the contract.
Check: TypeAlias = Callable[[Checker], None]

_HOST = (schema.DeviceType.CPU, 0)
_ACCELERATOR = schema.DeviceType.CUDA
_UNKNOWN_OPTION = "no_such_option"


def _require(condition: object, breach: str) -> None:
    if not condition:
        raise wrong(Fault.CONTRACT, breach)


def same_bytes(checker: Checker) -> None:
    """The bytes are the same in another process, with another hash seed and in another folder."""
    options = {name: _absolute_if_file(value) for name, value in checker.settings.options.items()}
    settings = replace(checker.settings, options=options)
    here = digests(settings)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1",
    }
    with ScratchFolder() as folder:
        request = folder / "request"
        reply = folder / "reply"
        request.write_bytes(pickle.dumps((list(map(os.path.abspath, ptekit.backends.__path__)), settings)))
        other = run_child([sys.executable, "-P", "-m", Probe.__module__, request, reply], folder, environment)
        last_line = other.stderr.strip().rpartition("\n")[2]
        _require(reply.exists(), f"the export fails in another process and folder: {last_line}")
        there = pickle.loads(reply.read_bytes())
    differing = [flow for flow in here if here[flow] != there.get(flow)]
    _require(not differing, f"another process writes other bytes, through {', '.join(differing)}")


def _absolute_if_file(value: Any) -> Any:
    return str(Path(value).absolute()) if isinstance(value, str) and os.path.isfile(value) else value


def answers(flow: str, checker: Checker) -> None:
    """The program calls the backend's delegate, and gives eager's answers."""
    probe = Probe(checker.settings)
    exported = probe.export(flow)
    ids = {delegate.id for delegate in _plan(exported.lowered.buffer).delegates}
    expected = checker.backend.delegate_id
    _require(ids == {expected}, f"the file's delegates are {sorted(ids)}, and not only {expected}")
    checker.compare(probe.case, exported)


def program_untouched(flow: str, checker: Checker) -> None:
    """The caller's program and its weights are as they were."""
    probe = Probe(checker.settings)
    program = probe.program_for(flow)
    text = str(program)
    weights = copy.deepcopy(dict(program.state_dict))
    probe.export(flow)
    _require(str(program) == text, "the export changes the caller's graph")
    _require(program.state_dict.keys() == weights.keys(), "the export adds or removes the caller's weights")
    for name, weight in program.state_dict.items():
        _require(torch.equal(weight, weights[name]), f"the export changes the caller's weight {name}")


def preprocess_untouched(checker: Checker) -> None:
    """`preprocess` gives the same payload again, and leaves its program and its specs as they were."""
    delegate = Probe(checker.settings).first_delegate()
    program = delegate.original_module
    specs = delegate.compile_specs
    before = str(program), copy.deepcopy(specs)
    again = checker.backend.details.preprocess(program, specs)
    _require(again.processed_bytes == delegate.processed_bytes, "preprocess gives another payload each time")
    _require((str(program), specs) == before, "preprocess changes its program or its compile specs")


def debug_handles(checker: Checker) -> None:
    """The debug handle map names the partition's own nodes."""
    delegate = Probe(checker.settings).first_delegate()
    handles = {node.meta.get("debug_handle") for node in delegate.original_module.graph.nodes} - {None}
    mapping = delegate.meta["debug_handle_map"]
    _require(mapping, "build returns no debug_handle_map")
    key_types = set(map(type, mapping))
    _require(key_types in ({int}, {str}), "the keys of debug_handle_map must be all integers or all strings")
    for identifier, mapped in mapping.items():
        is_valid = isinstance(mapped, tuple) and mapped and handles.issuperset(mapped)
        _require(is_valid, f"debug_handle_map[{identifier!r}] is {mapped!r}: no tuple of its nodes' handles")


def verdict_reasons(checker: Checker) -> None:
    """Every verdict has a reason, in either dialect and on an unusual dtype. Every refusal is reported."""
    probe = Probe(checker.settings)
    in_float64 = to_edge(Probe(checker.settings, torch.float64).program).exported_program()
    for program in (probe.program.run_decompositions({}), in_float64):
        for node in program.graph.nodes:
            if node.op == "call_function":
                verdict = checker.backend.verdict(node, {}, checker.options)
                _require(verdict.reason.strip(), f"the verdict on {describe(node)} has no reason")
    on_cpu = probe.export("lower").lowered.report.cpu_operators
    is_blocked = any(call.operator.startswith(BLOCKED_OPERATOR) for call in on_cpu)
    _require(is_blocked, f"the report does not list {BLOCKED_OPERATOR}, which operator_blocklist names")
    for call in on_cpu:
        _require(call.reason and call.source, f"the report gives {call.operator} no reason or no source line")


def target_device(flow: str, checker: Checker) -> None:
    """Delegates' tensors and specs carry the target device, and the method's own tensors are on the host."""
    settings = checker.settings
    device = _HOST
    expected_specs = []
    if "target_device" in {option.name for option in fields(checker.options)}:
        index = _device_index(checker)
        device = (_ACCELERATOR, index)
        expected_specs = [f"{_ACCELERATOR.name.lower()}:{index}".encode()]
        # The spec must come out in its one spelling, however the option is written.
        options = {**settings.options, "target_device": f" {_ACCELERATOR.name} : {index} "}
        settings = replace(settings, options=options)
    plan = _plan(Probe(settings).export(flow).lowered.buffer)
    arguments = [
        index for step in steps(plan) if isinstance(step, schema.DelegateCall) for index in step.args
    ]
    _require(_devices(plan, arguments) == {device}, "a delegate's tensors are not all on the target device")
    _require(_devices(plan, [*plan.inputs, *plan.outputs]) == {_HOST}, "an input or output is off the host")
    for delegate in plan.delegates:
        specs = [bytes(spec.value) for spec in delegate.compile_specs if spec.key == "target_device"]
        _require(specs == expected_specs, f"the target_device specs are {specs}, and not {expected_specs}")


def _device_index(checker: Checker) -> int:
    """Returns 1, or 0 for a backend that refuses every device but the first."""
    try:
        checker.backend.options.parse({"target_device": f"{_ACCELERATOR.name}:1"})
    except PtekitError:
        return 0
    return 1


def _devices(plan: schema.ExecutionPlan, indices: Iterable[int]) -> set[tuple[schema.DeviceType, int]]:
    values = (plan.values[index].val for index in indices)
    infos = [value.extra_tensor_info for value in values if isinstance(value, schema.Tensor)]
    return {(info.device_type, info.device_index) if info else _HOST for info in infos}


def unknown_options(checker: Checker) -> None:
    """An unknown option is an error that names it, also when it comes as a compile spec."""
    backend = checker.backend
    _require_refusal(partial(backend.options.parse, {_UNKNOWN_OPTION: 1}), "an unknown option")
    delegate = Probe(checker.settings).first_delegate()
    specs = [*delegate.compile_specs, CompileSpec(_UNKNOWN_OPTION, b"1")]
    _require_refusal(partial(backend.details.preprocess, delegate.original_module, specs), "an unknown spec")


def _require_refusal(attempt: Callable[[], object], what: str) -> None:
    try:
        attempt()
    except PtekitError as error:
        _require(_UNKNOWN_OPTION in str(error), f"the error for {what} does not name it: {error}")
    else:
        raise wrong(Fault.CONTRACT, f"{what} is accepted")


def _plan(buffer: bytes) -> schema.ExecutionPlan:
    return PteFile(buffer).program.execution_plan[0]


CHECKS: dict[str, Check] = {
    **{f"answers.{flow}": partial(answers, flow) for flow in FLOWS},
    **{f"program-untouched.{flow}": partial(program_untouched, flow) for flow in FLOWS},
    **{f"target-device.{flow}": partial(target_device, flow) for flow in FLOWS},
    "preprocess-untouched": preprocess_untouched,
    "debug-handles": debug_handles,
    "verdict-reasons": verdict_reasons,
    "unknown-options": unknown_options,
    "same-bytes": same_bytes,
}
