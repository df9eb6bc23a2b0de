"""Finds the state that a method keeps in the host's planned memory."""

from executorch.exir import schema

from ptekit.exir_ext.pte.files import has_stored_value, steps


def host_state(plan: schema.ExecutionPlan) -> list[schema.Tensor]:
    """Returns the planned host tensors that have an initial value, or that `copy_` writes to."""
    written = {
        step.args[0]
        for step in steps(plan)
        if isinstance(step, schema.KernelCall) and plan.operators[step.op_index].name == "aten::copy_"
    }
    state = []
    for index, value in enumerate(plan.values):
        tensor = value.val
        if not isinstance(tensor, schema.Tensor) or not tensor.allocation_info or index in plan.inputs:
            continue
        # A constant that is loaded into a device's planned memory has an initial value too.
        is_on_host = not (tensor.extra_tensor_info and tensor.extra_tensor_info.device_type)
        if is_on_host and (has_stored_value(tensor) or index in written):
            state.append(tensor)
    return state
