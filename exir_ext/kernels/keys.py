"""Kernel keys, which give the dtype and the dim order of each tensor of a call."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ptekit.exir_ext.errors import UsageError, unknown_name

KERNEL_KEY_VERSION = 1
MAX_KEYS_PER_KERNEL = 4096
# The runtime's limit on a tensor's rank.
_MAX_RANK = 16

# The runtime's dtypes, in the order of their numbers, from 0.
ScalarType = IntEnum(
    "ScalarType",
    "Byte Char Short Int Long Half Float Double ComplexHalf ComplexFloat ComplexDouble Bool "
    "QInt8 QUInt8 QInt32 BFloat16 QUInt4x2 QUInt2x4 Bits1x8 Bits2x4 Bits4x2 Bits8 Bits16 "
    "Float8_e5m2 Float8_e4m3fn Float8_e5m2fnuz Float8_e4m3fnuz UInt16 UInt32 UInt64",
    start=0,
)


@dataclass(frozen=True)
class ETKernelKeyOpArgMeta:
    """The dtype and the dim order of one tensor argument."""

    arg_name: str
    # The name of a member of ScalarType.
    dtype: str
    dim_order: tuple[int, ...]

    def to_native_string(self) -> str:
        return f"{ScalarType[dtype_name(self.dtype)].value};{','.join(map(str, self.dim_order))}"


@dataclass(frozen=True)
class ETKernelKey:
    """The tensor types that a kernel serves. A default key serves every call that no other key matches."""

    arg_meta: tuple[ETKernelKeyOpArgMeta, ...] = ()
    default: bool = False
    version: int = KERNEL_KEY_VERSION

    def to_native_string(self) -> str:
        """Returns the key as the runtime writes it, as in `v1/6;0,1|6;0,1`."""
        tensors = "|".join(meta.to_native_string() for meta in self.arg_meta)
        return "default" if self.default else f"v{self.version}/{tensors}"

    @staticmethod
    def from_native_string(text: str) -> ETKernelKey:
        """Parses what `to_native_string` returns. The text has no argument names, so those are left empty."""
        if text == "default":
            return DEFAULT_KEY
        tensor = r"\d{1,3};(?:\d{1,3}(?:,\d{1,3})*)?"
        match = re.fullmatch(rf"v(\d{{1,9}})(?:/({tensor}(?:\|{tensor})*)?)?", text, re.ASCII)
        if not match:
            raise UsageError(f"{text!r} is not a kernel key, such as 'v1/6;0,1|6;0,1' or 'default'")
        version, tensors = match.groups()
        arg_meta = []
        for part in tensors.split("|") if tensors else []:
            dtype, order = part.split(";")
            axes = order.split(",") if order else []
            arg_meta.append(ETKernelKeyOpArgMeta("", dtype_name(int(dtype)), dim_order(axes)))
        return ETKernelKey(tuple(arg_meta), version=int(version))

    @staticmethod
    def gen_from_yaml(
        args: Mapping[str, Sequence[Any]],
        type_alias_map: Mapping[str, Any],
        dim_order_alias_map: Mapping[str, Any],
    ) -> list[ETKernelKey]:
        """Returns a key for each way to choose one dtype per type alias. The first alias varies slowest.

        `args` gives each argument a type and a dim order. Each of those is an alias or the value itself.
        """
        choices: dict[Any, list[str]] = {}
        tensors = []
        for name, pair in args.items():
            if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
                raise UsageError(
                    f"argument {name} needs a type and a dim order, as in [T0, D0], not {pair!r}"
                )
            types, order = pair
            is_alias = isinstance(types, str) and types in type_alias_map
            if isinstance(types, str) and not is_alias and types not in ScalarType.__members__:
                raise unknown_name("type alias or dtype", types, [*type_alias_map, *ScalarType.__members__])
            if isinstance(order, str) and order not in dim_order_alias_map:
                defined = ", ".join(dim_order_alias_map) or "none"
                raise UsageError(f"undefined dim order alias {order!r}. Defined: {defined}")
            # Arguments share a dtype only by sharing an alias.
            group = types if is_alias else (name,)
            choices[group] = dtype_names(type_alias_map[types] if is_alias else types)
            axes = dim_order_alias_map[order] if isinstance(order, str) else order
            tensors.append((name, group, dim_order(axes)))

        count = math.prod(map(len, choices.values()))
        if count > MAX_KEYS_PER_KERNEL:
            raise UsageError(
                f"the type aliases combine into {count} keys, and the limit is {MAX_KEYS_PER_KERNEL}"
            )
        keys = []
        for dtypes in itertools.product(*choices.values()):
            dtype_of = dict(zip(choices, dtypes, strict=True))
            arg_meta = (ETKernelKeyOpArgMeta(name, dtype_of[group], order) for name, group, order in tensors)
            keys.append(ETKernelKey(tuple(arg_meta)))
        return keys


DEFAULT_KEY = ETKernelKey(default=True)


def dtype_name(dtype: Any) -> str:
    """Returns the name in ScalarType of a dtype that is given by name or by number."""
    if isinstance(dtype, int) and 0 <= dtype < len(ScalarType):
        return ScalarType(dtype).name
    if isinstance(dtype, str) and dtype in ScalarType.__members__:
        return dtype
    raise unknown_name("dtype", dtype, ScalarType.__members__)


def dtype_names(dtypes: Any) -> list[str]:
    """Returns the distinct names of one dtype or of a list of them."""
    names = list(dict.fromkeys(map(dtype_name, dtypes if isinstance(dtypes, list | tuple) else [dtypes])))
    if not names:
        raise UsageError("a list of dtypes is empty")
    return names


def dim_order(axes: Any) -> tuple[int, ...]:
    """Parses a dim order, whose axes are given as numbers or as text."""
    texts = [str(axis) for axis in axes] if isinstance(axes, list | tuple) else [None]
    if len(texts) > _MAX_RANK or set(texts) != set(map(str, range(len(texts)))):
        raise UsageError(
            f"the dim order {axes!r} is not a permutation of 0, 1, ... with at most {_MAX_RANK} axes"
        )
    return tuple(map(int, axes))
