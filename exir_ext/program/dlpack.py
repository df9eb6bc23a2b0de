"""Changes the device or dtype that a DLPack capsule declares, where ExecuTorch's Python API cannot."""

import ctypes
from dataclasses import dataclass
from typing import Any

# The offset of the DLTensor in each kind of capsule, as dlpack.h declares it.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_BFLOAT_TYPE_CODE = 4


class TensorHeader(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def tensor_header(capsule: Any) -> TensorHeader:
    """Returns the header of a capsule's tensor. Assigning to a field of it changes the capsule."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    name = name_of(capsule)
    return TensorHeader.from_address(address_of(capsule, name) + _TENSOR_OFFSETS[name])


@dataclass(frozen=True)
class AsBfloat16:
    """Presents an int16 tensor on a device as bfloat16.

    The runtime copies only NumPy's dtypes to a device, so a bfloat16 input is copied there as int16.
    """

    bits: Any

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.bits.__dlpack_device__()

    def __dlpack__(self, **settings: Any) -> Any:
        capsule = self.bits.__dlpack__(**settings)
        tensor_header(capsule).type_code = _BFLOAT_TYPE_CODE
        return capsule
