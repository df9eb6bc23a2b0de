"""Reads from a delegate's payload which approximations it makes. The dtypes of its tensors tell that."""

from collections import Counter
from collections.abc import Mapping, Sequence

from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.payload_facts import INT8_ARITHMETIC, INT8_INPUTS, PayloadFacts
from ptekit.exir_ext.pte.flatbuffer import Flatbuffer, Table

# A payload may start with a header, which has this mark and the position of the flatbuffer.
_MAGIC = b"XH00"
_MAGIC_POSITION = 4
_OFFSET_POSITION = 10
# These follow XNNPACK's schema: the slot of a graph's values, and the union member of a quantized one.
_VALUES_SLOT = 2
_QUANTIZED_VALUE = 2
_DTYPES = {
    1: "float32",
    2: "float16",
    3: "static int8",
    5: "int32",
    6: "int8 per channel",
    7: "int32",
    8: "int4 per channel",
    9: "dynamic int8",
    10: "int4 in groups",
}
# The approximation that comes with each dtype, and the error that it is allowed.
_APPROXIMATIONS = {
    "dynamic int8": (INT8_INPUTS, 5e-2),
    "static int8": (INT8_ARITHMETIC, 5e-2),
}


def describe(payload: memoryview, _: Mapping[str, memoryview], __: Sequence[CompileSpec]) -> PayloadFacts:
    whole = Flatbuffer(payload)
    has_header = whole.bytes(_MAGIC_POSITION, len(_MAGIC)) == _MAGIC
    start = whole.numbers("I", _OFFSET_POSITION)[0] if has_header else 0
    dtypes = Counter(map(_dtype, Flatbuffer(payload[start:]).root().tables(_VALUES_SLOT)))
    return PayloadFacts(
        summary=f"{counted(len(payload), 'byte')} that ptekit cannot read, apart from the tensors' dtypes",
        details={"tensors": dict(dtypes.most_common())},
        approximations=dict(_APPROXIMATIONS[dtype] for dtype in dtypes if dtype in _APPROXIMATIONS),
        has_state=False,
    )


def _dtype(value: Table) -> str:
    tensor = value.table(1)
    if tensor and value.number(0, "B") == _QUANTIZED_VALUE:
        tensor = tensor.table(0)
    return _DTYPES.get(tensor.number(0, "h") if tensor else 0, "other")
