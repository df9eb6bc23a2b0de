"""How the runtime calls an operator's kernel."""

from dataclasses import replace

from torchgen.model import NativeFunction

from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.kernels.keys import ETKernelKey


def qualified_name(function: NativeFunction) -> str:
    return f"{function.namespace}::{function.func.name}"


def runtime_key(function: NativeFunction, key: ETKernelKey) -> ETKernelKey:
    """The key that the runtime looks for, given one that names the arguments.

    It lists the single tensors on the call's stack: the arguments in the schema's order, then the return
    value. So one `out` appears twice. Lists do not count, and several outputs are returned as one.
    """
    if key.default:
        return key
    given = {meta.arg_name: meta for meta in key.arg_meta}
    arguments = list(function.func.schema_order_arguments())
    tensors = {
        argument.name: argument for argument in arguments if str(argument.type) in ("Tensor", "Tensor?")
    }
    for name in given:
        if name not in tensors:
            raise unknown_name("tensor argument", name, tensors)
    for name, argument in tensors.items():
        if name not in given and not argument.type.is_nullable():
            raise UsageError(f"arg_meta leaves out the tensor {name}, so no call could match it")
    returned = list(function.func.arguments.out) or [
        argument for argument in arguments[:1] if argument.is_write
    ]
    names = [*tensors, *([returned[0].name] if len(returned) == 1 else [])]
    return replace(key, arg_meta=tuple(given[name] for name in names if name in given))
