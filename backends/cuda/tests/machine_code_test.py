"""The static check of machine code for tensor-core instructions and wide loads."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.cuda.payload import sass
from ptekit.backends.cuda.payload.machine_code import KernelCode, examine
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.exir_ext.decoder_operators import attend
from ptekit.tests.support.models import Function, export, randn

# `rows` takes four bytes and four of padding, so on sm_80 X is at 0x160 and W at 0x170.
PARAMETERS = {"X": "*bf16", "rows": "i32", "W": "*u8"}
LISTING = """
    /*0000*/      IADD3 R2, P0, R0, c[0x0][0x160], RZ ;
    /*0010*/      ULDC.64 UR4, c[0x0][0x170] ;
    /*0020*/      ISETP.NE.AND P1, PT, R2, c[0x0][0x168], PT ;
    /*0030*/  @P1 BRA 0x80 ;
    /*0040*/      IMAD.WIDE R2, R0, 0x10, UR4 ;
    /*0050*/      LDG.E.LTC128B.U16 R4, [R2.64] ;
    /*0060*/      LDGSTS.E.BYPASS.128 [R9], desc[UR8][R2.64+0x40], P0 ;
    /*0070*/      BRA 0xb0 ;
    /*0080*/      LDG.E.64 R2, [R2.64] ;
    /*0090*/      LDG.E R4, [R2.64] ;
    /*00a0*/      HFMA2.MMA R0, -RZ, RZ, 0, 0 ;
    /*00b0*/      EXIT ;
"""


def test_a_load_is_traced_to_its_parameter_along_each_branch():
    code = sass.parse(LISTING)
    assert sass.load_widths(code, PARAMETERS, sm=80) == {"W": [16, 128], "X": [64], "": [32]}
    assert not any(instruction.uses_tensor_cores for instruction in code)


@pytest.mark.parametrize(
    ("sm", "key", "opcodes", "bits", "fault"),
    [
        (80, "product bfloat16", ["HMMA"], [], None),
        (80, "product bfloat16", [], [], "it does not use the tensor cores"),
        (90, "cached_attention float16", [], [], "it does not use the tensor cores"),
        (75, "product float16", [], [], None),
        (80, "product float32", [], [], None),
        (80, "row_product float32", [], [128, 64], "it loads weights 64 bits at a time"),
        (80, "row_product bfloat16", [], [], "no load of its weights was found"),
    ],
)
def test_what_counts_as_a_fault(sm, key, opcodes, bits, fault):
    assert KernelCode(sm, "kernel", Signature.parse(key), opcodes, bits).fault == fault


@pytest.mark.extended
def test_compiled_kernels_use_tensor_cores_and_wide_loads_unless_their_rows_are_unaligned(tmp_path):
    def layers(m, row, heads, position):
        return (
            *(layer(row) for layer in (m.plain, m.int8, m.int4)),
            m.odd(row[:, :75]),
            m.plain(heads.view(-1, 576)),
            F.scaled_dot_product_attention(*[heads.transpose(1, 2)] * 3),
            attend(row.view(1, 1, 9, 64), heads, heads, position, 1, True, 0.125, 0, 0.0, None),
        )

    linears = {name: nn.Linear(576, 1536) for name in ("plain", "int8", "int4")}
    model = Function(layers, **linears, odd=nn.Linear(75, 64)).bfloat16()
    program = export(model, randn(1, 576).bfloat16(), randn(1, 96, 3, 64).bfloat16(), torch.tensor([4]))
    options = {"targets": "sm_80,sm_90,sm_120", "module_encodings": "int8:int8,plain:float32,odd:float32"}
    path, _ = ptekit.lower(program, backend="cuda", quantize="int4", options=options).save(tmp_path / "m.pte")
    kernels = list(examine(path))

    kinds = {kernel.signature.kind for kernel in kernels}
    assert kinds == set(ProblemKind) - {ProblemKind.CONVOLUTION} and len(kernels) == 3 * 7
    faults = [(each.sm, each.signature.numbers["weight"], each.fault) for each in kernels if each.fault]
    assert faults == [(sm, (64, 75), "it loads weights 16 bits at a time") for sm in (80, 90, 120)]
