"""Models whose operators sit on chosen devices, and a check of where a `.pte` places its tensors."""

import torch
from executorch.exir.schema import DelegateCall, DeviceType, KernelCall, Tensor, TensorList

from ptekit.backends.demo import DemoPartitioner
from ptekit.tests.support.executorch_reader import parse_pte


class On(torch.nn.Module):
    """Submodules that call a function, and so tell `partitioners` where its operators belong.

    `cuda0` and `cuda1` are delegates on those devices, `host` is a delegate on the host, and `plain` is
    CPU kernels.
    """

    def __init__(self):
        super().__init__()
        self.cuda0, self.cuda1, self.host, self.plain = (_Call() for _ in range(4))


class _Call(torch.nn.Module):
    def forward(self, function, *inputs):
        return function(*inputs)


def partitioners():
    """Returns a demo partitioner for each delegate of a model that has an `On` named `on`."""
    targets = {"cuda0": "cuda:0", "cuda1": "cuda:1", "host": None}
    return [DemoPartitioner(device, nn_module_allowlist=[f"on.{name}"]) for name, device in targets.items()]


class Placement:
    """The devices of the tensors in a program's first method."""

    def __init__(self, buffer):
        self.plan = parse_pte(buffer).program.execution_plan[0]
        self.steps = [instruction.instr_args for instruction in self.plan.chains[0].instructions]

    def devices(self, indices):
        """Returns the device of each tensor among the values with these indices, in order."""
        devices = []
        for value in (self.plan.values[index].val for index in indices):
            if isinstance(value, TensorList):
                devices += self.devices(value.items)
            elif isinstance(value, Tensor):
                info = value.extra_tensor_info
                is_on_cuda = info and info.device_type == DeviceType.CUDA
                devices.append(f"cuda:{info.device_index}" if is_on_cuda else "cpu")
        return devices

    @property
    def copies(self):
        """The source device and the destination device of each copy between devices."""
        return [
            tuple(self.devices(step.args[:2]))
            for step in self.steps
            if self._kernel(step).startswith("et_copy")
        ]

    def assert_sound(self):
        """Asserts that each call's tensors are on its device, and are planned in that device's memory."""
        for step in self.steps:
            kernel = self._kernel(step)
            if isinstance(step, DelegateCall):
                specs = {
                    spec.key: spec.value for spec in self.plan.delegates[step.delegate_index].compile_specs
                }
                assert set(self.devices(step.args)) == {specs.get("target_device", b"cpu").decode()}
            elif kernel.startswith("et_copy"):
                on_host = [device == "cpu" for device in self.devices(step.args[:2])]
                assert on_host == ([True, False] if "h2d" in kernel else [False, True])
            elif kernel == "executorch_prim::et_view":
                assert len(set(self.devices(step.args))) == 1
            elif kernel and kernel != "aten::sym_size":
                assert set(self.devices(step.args)) <= {"cpu"}, kernel
        arenas = {
            entry.buffer_idx: f"cuda:{entry.device_index}"
            for entry in self.plan.non_const_buffer_device or ()
        }
        for index, value in enumerate(self.plan.values):
            if isinstance(value.val, Tensor) and value.val.allocation_info:
                assert self.devices([index]) == [arenas.get(value.val.allocation_info.memory_id, "cpu")]

    def _kernel(self, step):
        return self.plan.operators[step.op_index].name if isinstance(step, KernelCall) else ""
