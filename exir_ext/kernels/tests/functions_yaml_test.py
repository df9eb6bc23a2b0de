"""Tests of reading `functions.yaml` files, against the parser in ExecuTorch's wheel and on bad input."""

import re
from functools import cache
from importlib.resources import files
from pathlib import Path

import pytest
from executorch.codegen import gen
from torchgen.selective_build.selector import SelectiveBuilder

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.kernels import ETKernelKey, KernelLibrary, read_functions_yaml

WHEEL = Path(str(files("executorch.exir"))).parent
ATEN = Path(str(files("torchgen"))) / "packaged/ATen/native"
# edge.yaml has `func` entries too, but of dtype constraints.
SHIPPED = [
    path.relative_to(WHEEL)
    for path in sorted(WHEEL.rglob("*.yaml"))
    if re.search(r"^- (op|func):", path.read_text(), re.MULTILINE) and path.name != "edge.yaml"
]

GOOD = """\
# Kernels für tests
- op: add.out
  type_alias:
    T0: [Float, Double]
  dim_order_alias: &orders
    D0: [0]
  kernels:
    - arg_meta:
        out: [T0, D0]
        self: [T0, D0]
        other: [T0, D0]
      kernel_name: mine::add_vectors
    - arg_meta: null
      kernel_name: mine::add_out

- func: mine::scale.out(Tensor x, float by, *, Tensor(a!) out) -> Tensor(a!)
  dim_order_alias:
    <<: *orders
  dispatch:
    CPU: scale_out
    CUDA: scale_cuda_out
"""


@pytest.fixture
def write(tmp_path):
    def write(contents, name="functions.yaml"):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return tmp_path / name

    return write


def table(parsed):
    """Returns each operator's kernels by key, without the comma that the wheel puts after a rank-1 order."""
    return {
        str(operator): {
            re.sub(r",(?=\||$)", "", key.to_native_string()): f"{kernel.cpp_namespace}::{kernel.kernel}"
            for key, kernel in kernels.items()
        }
        for operator, kernels in parsed.kernel_index.index.items()
    }


def read_by_the_wheel(path):
    everything = SelectiveBuilder.get_nop_selector()
    return gen.parse_yaml_files(
        str(ATEN / "tags.yaml"), str(ATEN / "native_functions.yaml"), str(path), None, everything, False
    )[0]


@pytest.fixture(scope="module", autouse=True)
def aten_is_parsed_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gen, "parse_et_yaml", cache(gen.parse_et_yaml))
        yield


def test_every_shipped_file_is_tried():
    assert len(SHIPPED) == 10


@pytest.mark.parametrize("name", SHIPPED, ids=str)
def test_finds_the_kernels_that_the_wheels_parser_finds(name):
    ours, theirs = read_functions_yaml(WHEEL / name), read_by_the_wheel(WHEEL / name)
    assert table(ours) == table(theirs)

    def signatures(parsed):
        return [
            (f.namespace, f.func.name, [(a.name, a.type) for a in f.func.schema_order_arguments()])
            for f in parsed.native_functions
        ]

    assert signatures(ours) == signatures(theirs)


EXPECTED = {
    "add.out": {
        "v1/6;0|6;0|6;0": "mine::native::add_vectors",
        "v1/7;0|7;0|7;0": "mine::native::add_vectors",
        "default": "mine::native::add_out",
    },
    "scale.out": {"default": "at::native::scale_out"},
}


@pytest.mark.parametrize(
    "contents",
    [
        GOOD,
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("\n", "  # why\n"),
        f"---\n{GOOD}...\n",
        *(GOOD.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
    ],
    ids=range(9),
)
def test_common_encodings_and_line_endings_are_read(write, contents):
    assert table(read_functions_yaml(write(contents))) == EXPECTED


@pytest.mark.parametrize("contents", ["", "# nothing yet\n", "---\n", "[]", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_has_no_kernels(write, contents):
    parsed = read_functions_yaml(write(contents))
    assert (parsed.native_functions, parsed.kernel_index.index) == ([], {})


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("self: [T0, D0]", "self: [T1, D0]", 9, "unknown type alias or dtype 'T1'"),
        ("self: [T0, D0]", "self: [T0, D1]", 9, "undefined dim order alias 'D1'"),
        ("self: [T0, D0]", "self: T0", 9, "needs a type and a dim order"),
        ("self: [T0, D0]", "slef: [T0, D0]", 9, "unknown tensor argument 'slef'"),
        ("        self: [T0, D0]\n", "", 9, "leaves out the tensor self"),
        ("other: [T0, D0]", "self: [T0, D0]", 11, "'self' appears twice"),
        ("Double", "float64", 4, "unknown dtype 'float64'"),
        ("D0: [0]", "D0: [0, 2]", 6, "not a permutation"),
        ("D0: [0]", "D0: [0", 7, "broken YAML"),
        ("    T0", "\tT0", 4, "broken YAML"),
        ("Double", "Dou\x01ble", 4, "broken YAML"),
        ("op: add.out", "op: ad.out", 2, "ATen has no operator ad.out"),
        ("op: add.out", "name: add.out", 2, "unknown field 'name'"),
        (
            "func: mine::scale.out(Tensor x, float by, *, Tensor(a!) out) -> Tensor(a!)",
            "op: aten::add.out",
            16,
            "already, on line 2",
        ),
        ("mine::scale.out(Tensor x, float by", "mine::add.out(Tensor x, float by", 16, "ignores namespaces"),
        ("float by", "flaot by", 16, "cannot read the schema"),
        ("mine::scale", 'mine::"scale', 16, "not an operator's name"),
        ("mine::add_out", "system(); f", 14, "not a C\\+\\+ function's name"),
        ("mine::add_out", "mine::add_out\n    - kernel_name: again", 15, "the key default already"),
        ("      kernel_name: mine::add_out\n", "", 13, "needs a kernel_name"),
        ("CUDA:", "GPU:", 21, "not a dispatch key"),
        (GOOD, "op: add.out", 1, "must be a list"),
        (GOOD, "- &a [*a]", 1, "contains itself"),
        (GOOD, "[" * 100_000, 1, "nest"),
        (
            GOOD,
            "- &a0 [x]\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(99)),
            32,
            "nested deeper than the limit",
        ),
        (
            GOOD,
            "- &a0 [x]\n" + "".join(f"- &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
            7,
            "limit of 200000 values",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_names_the_file_and_the_line(write, old, new, line, message):
    with pytest.raises(UsageError, match=rf"functions\.yaml:{line}: .*{message}"):
        read_functions_yaml(write(GOOD.replace(old, new)))


def test_a_vast_product_of_aliases_is_refused_before_it_is_made():
    args = {f"x{n}": (["Int", "Long", "Float"], []) for n in range(40)}
    with pytest.raises(UsageError, match="the limit is 4096"):
        ETKernelKey.gen_from_yaml(args, {}, {})


def test_a_library_has_the_runtimes_keys_and_keeps_namespaces_apart(write):
    later = "- op: add.out\n  kernels: [{kernel_name: better::add_out}]"
    library = KernelLibrary.shipped().extended([write(GOOD), write(later, "later.yaml")])

    def serving(operator, key):
        return library.find(operator, ETKernelKey.from_native_string(key)).cpp_name

    assert serving("aten::add.out", "v1/6;0|6;0|6;0|6;0") == "mine::native::add_vectors"
    assert serving("aten::add.out", "v1/6;0|6;0|6;0") == "better::native::add_out"
    assert serving("quantized_decomposed::add.out", "v1/6;0") == "torch::executor::native::quantized_add_out"
    assert "mine::scale.out" not in KernelLibrary.shipped()
