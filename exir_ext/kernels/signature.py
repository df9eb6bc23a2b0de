"""The name and the key under which the runtime looks up an operator's kernel."""

from dataclasses import replace

from torchgen.model import NativeFunction

from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.kernels.keys import ETKernelKey


def qualified_name(function: NativeFunction) -> str:
    return f"{function.namespace}::{function.func.name}"


def runtime_key(function: NativeFunction, key: ETKernelKey) -> ETKernelKey:
    """Converts a key that names its arguments to the key that the runtime looks for.

    The runtime's key lists the single tensors on the call's stack: the arguments in the schema's order, and
    then the return value. So a single `out` appears twice. Lists do not count, and several outputs are
    returned as one list.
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
    returned = list(function.func.arguments.out)
    if not returned and arguments and arguments[0].is_write:
        # An in-place operator returns its first argument.
        returned = [arguments[0]]
    names = list(tensors)
    if len(returned) == 1:
        names.append(returned[0].name)
    return replace(key, arg_meta=tuple(given[name] for name in names if name in given))
