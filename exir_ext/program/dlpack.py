"""Relabels the tensor in a DLPack capsule, where ExecuTorch's Python API has no other way."""

import ctypes
from dataclasses import dataclass
from typing import Any

# Where dlpack.h has the DLTensor, in each kind of capsule.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_BFLOAT = 4


class Labels(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def labels_in(capsule: Any) -> Labels:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    name = name_of(capsule)
    return Labels.from_address(address_of(capsule, name) + _OFFSETS[name])


@dataclass(frozen=True)
class AsBfloat16:
    """The runtime copies only NumPy's dtypes to a device. This takes the same bits there as int16."""

    bits: Any

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.bits.__dlpack_device__()

    def __dlpack__(self, **settings: Any) -> Any:
        labels_in(capsule := self.bits.__dlpack__(**settings)).type_code = _BFLOAT
        return capsule
