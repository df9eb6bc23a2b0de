"""Runs a `.pte` without ExecuTorch's runtime: CPU calls in PyTorch, and delegates by backends' runners."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type, stride_from_dim_order
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import record_value
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.executorch_internals import quantized_operators
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.exir_ext.pte.files import PteFile, external_key
from ptekit.exir_ext.running import LoadedPayload, LoadingRunner, PayloadRunner
from ptekit.exir_ext.torch_internals import schema_of


class SimulatedMethod:
    """One method of a program. Tensors lie where the file's memory plan puts them, and state persists."""

    def __init__(
        self,
        file: PteFile | bytes,
        runners: Mapping[str, PayloadRunner],
        name: str = "forward",
        external_data: Mapping[str, memoryview] | None = None,
    ) -> None:
        self._file = file if isinstance(file, PteFile) else PteFile(file)
        self._runners = runners
        self._delegates: dict[int, LoadedPayload] = {}
        self._named_data = {**(external_data or {}), **self._file.named_data}
        self._plan = {plan.name: plan for plan in self._file.program.execution_plan}[name]
        # Memory starts as NaN, so that a read of uninitialized memory shows in the results.
        self._arenas = [
            torch.full((size,), 0xFF, dtype=torch.uint8) for size in self._plan.non_const_buffer_sizes
        ]
        self._values = [self._load(value.val) for value in self._plan.values]

    def __call__(self, *inputs: Any) -> list[Any]:
        for index, value in zip(self._plan.inputs, inputs, strict=True):
            self._store(index, value)
        instructions = [instruction.instr_args for instruction in self._plan.chains[0].instructions]
        position = 0
        while position < len(instructions):
            try:
                jump = self._execute(instructions[position])
            except (IndexError, RuntimeError) as error:
                if not isinstance(instructions[position], schema.KernelCall):
                    raise
                raise CallRejected(f"a kernel refused the call: {first_line(error)}", position) from error
            position = position + 1 if jump is None else jump
        results = [self._read(index) for index in self._plan.outputs]
        return [result.clone() if isinstance(result, torch.Tensor) else result for result in results]

    def _execute(self, instruction: Any) -> int | None:
        """Runs one instruction, and returns the index of the instruction that it jumps to, if it jumps."""
        match instruction:
            case schema.KernelCall():
                self._call_kernel(self._plan.operators[instruction.op_index], instruction.args)
            case schema.DelegateCall():
                self._call_delegate(instruction.delegate_index, instruction.args)
            case schema.MoveCall():
                self._values[instruction.move_to] = self._values[instruction.move_from]
            case schema.JumpFalseCall() if not self._read(instruction.cond_value_index):
                return instruction.destination_instruction
        return None

    def _call_kernel(self, operator: schema.Operator, indices: Sequence[int]) -> None:
        values = [self._read(index) for index in indices]
        if operator.name == "executorch_prim::et_view":
            self._values[indices[2]] = values[0].view(values[1])
            return
        if operator.name == "executorch_prim::et_copy_index":
            # A loop stacks its results, one row in each step.
            stacked, row, position = values
            self._store(indices[0], torch.cat([stacked[:position], row[None]]))
            return
        if operator.name == "executorch_prim::mod":
            # The runtime's remainder has the sign of the dividend.
            self._store(indices[2], int(math.fmod(values[0], values[1])))
            return
        if operator.name == "aten::index" and not values[0].numel() and len(values[1]) == 1:
            # The runtime checks these indices, and PyTorch would not.
            torch.empty(1).expand(len(values[0]))[values[1][0]]
        if operator.name == "dim_order_ops::_empty_dim_order":
            # The runtime only resizes the result. ExecuTorch's Python version of this operator always fails.
            self._store(indices[2], self._planned_tensor(self._plan.values[indices[2]].val, values[0]))
            return
        if operator.name.startswith("et_copy::"):
            self._store(indices[1], values[0])
            return
        namespace, name = operator.name.split("::")
        if namespace == "quantized_decomposed":
            self._call_quantized(name, operator.overload, indices)
            return
        op = getattr(getattr(getattr(torch.ops, namespace), name), operator.overload or "default")
        parameters = schema_of(op).arguments
        if not schema_of(op).is_mutable:
            self._store(indices[-1], op(*values[: len(parameters)]))
            return

        args = {
            parameter.name: _decode_argument(parameter, value)
            for parameter, value in zip(parameters, values, strict=False)
        }
        outs = {
            parameter.name: index
            for parameter, index in zip(parameters, indices, strict=False)
            if parameter.is_out
        }
        # PyTorch would reallocate an output that it resizes, so results go to temporaries and are then
        # stored.
        temporaries = {name: _resizable_like(args[name]) for name in outs}
        if name == "as_strided_copy":
            # The offset must count from the tensor's start, and not from the start of the planned memory.
            args["self"] = args["self"].clone()
        op(**args | temporaries)
        for name, index in outs.items():
            targets = self._values[index].items if isinstance(temporaries[name], list) else [index]
            for target, result in zip(targets, tree_leaves(temporaries[name]), strict=True):
                self._store(target, result)

    def _call_quantized(self, name: str, overload: str, indices: Sequence[int]) -> None:
        """Calls a quantized operator by its functional variant.

        The out variant is the runtime's own kernel, which aborts if it has to resize its output.
        """
        functional_overload = overload.lower().removesuffix("out").rstrip("_") or "default"
        op = getattr(getattr(quantized_operators(), name), functional_overload)
        given = zip(schema_of(op).arguments, map(self._read, indices), strict=False)
        args = {parameter.name: _decode_argument(parameter, value) for parameter, value in given}
        results = tree_leaves(op(**args))
        for index, result in zip(indices[len(args) :], results, strict=False):
            self._store(index, result)

    def _load_delegate(self, delegate: schema.BackendDelegate) -> LoadedPayload:
        if delegate.id not in self._runners:
            raise PtekitError(f"delegate {delegate.id} cannot be simulated")
        runner = self._runners[delegate.id]
        payload = bytes(self._file.payload(delegate))
        if isinstance(runner, LoadingRunner):
            return runner.load(payload, self._named_data)
        return partial(runner, payload, self._named_data)

    def _call_delegate(self, number: int, indices: Sequence[int]) -> None:
        if number not in self._delegates:
            self._delegates[number] = self._load_delegate(self._plan.delegates[number])
        # A delegate reads and writes memory without regard to strides.
        results = self._delegates[number]([_in_memory_order(self._read(index)) for index in indices])
        for index, result in zip(indices[len(indices) - len(results) :], results, strict=True):
            self._store(index, result)
            if isinstance(result, torch.Tensor):
                _in_memory_order(self._values[index]).copy_(result)

    def _load(self, value: Any) -> Any:
        """Converts a value of the program to Python. A list of references stays as it is until it is read."""
        match value:
            case schema.Tensor():
                return self._load_tensor(value)
            case schema.Null():
                return None
            case schema.Int() | schema.Bool() | schema.String() | schema.BoolList():
                return next(iter(vars(value).values()))
            case schema.Double():
                return float(value.double_val)
            case schema.DoubleList():
                return [float(item) for item in value.items]
        return value

    def _load_tensor(self, spec: schema.Tensor) -> torch.Tensor:
        tensor = self._planned_tensor(spec, spec.sizes)
        key = external_key(spec)
        if (spec.data_buffer_idx or key) and tensor.numel():
            stored = self._named_data[key] if key else self._file.stored_value(spec)
            data = bytearray(stored[: tensor.nbytes])
            _in_memory_order(tensor).view(-1).copy_(torch.frombuffer(data, dtype=tensor.dtype))
        return tensor

    def _planned_tensor(self, spec: schema.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        """Returns a tensor of these sizes in the spec's planned memory, or in new memory if it has none."""
        dtype = get_scalar_type(spec.scalar_type)
        strides = stride_from_dim_order(list(sizes), spec.dim_order)
        allocation = spec.allocation_info
        if not allocation:
            return torch.empty_strided(sizes, strides, dtype=dtype)
        size = math.prod(spec.sizes) * dtype.itemsize
        start = allocation.memory_offset
        memory = self._arenas[allocation.memory_id][start : start + size]
        return memory.view(dtype).as_strided(sizes, strides)

    def _read(self, index: int) -> Any:
        value = self._values[index]
        if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
            return [None if item < 0 else self._values[item] for item in value.items]
        return value

    def _store(self, index: int, value: Any) -> None:
        spec = self._plan.values[index].val
        if isinstance(spec, schema.Tensor):
            is_static = spec.shape_dynamism == schema.TensorShapeDynamism.STATIC
            if (is_static and list(value.shape) != spec.sizes) or value.numel() > math.prod(spec.sizes):
                raise PtekitError(
                    f"a tensor of shape {list(value.shape)} does not fit the planned {spec.sizes}"
                )
            value = self._planned_tensor(spec, value.shape).copy_(value.detach().clone())
        self._values[index] = value
        record_value(value)


def _in_memory_order(value: Any) -> Any:
    """Returns a view that reads a tensor's memory as if the tensor were contiguous."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.as_strided((value.numel(),), (1,)).view(value.shape)


def _resizable_like(out: Any) -> Any:
    """Returns a tensor without elements for each `out` argument, which PyTorch may then resize."""
    return [_resizable_like(item) for item in out] if isinstance(out, list) else out.new_empty(0)


def _decode_argument(parameter: Any, value: Any) -> Any:
    """Converts a dtype, which the file holds as a number, and drops a memory format."""
    kind = str(parameter.real_type)
    if value is not None and "ScalarType" in kind:
        return get_scalar_type(schema.ScalarType(value))
    return None if "MemoryFormat" in kind else value
