"""Tests of kernel keys and of the kernel index."""

import re
from importlib.resources import files

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchgen.model import BackendMetadata, DispatchKey, Location, NativeFunction, NativeFunctionsGroup

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.kernels import ETKernelIndex, ETKernelKey, ETKernelKeyOpArgMeta, ScalarType

DEFAULT = ETKernelKey(default=True)
FLOAT = ETKernelKey((ETKernelKeyOpArgMeta("self", "Float", (0, 1)),))
A, B = (BackendMetadata(name, False, "at::native") for name in "ab")


def function(schema):
    return NativeFunction.from_yaml({"func": schema, "dispatch": {"CPU": "f"}}, Location("", 0), set())[0]


NEG, NEG_OUT = (
    function("neg(Tensor self) -> Tensor"),
    function("neg.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)"),
)
NAME = NEG.func.name


def texts(*arguments):
    return [key.to_native_string() for key in ETKernelKey.gen_from_yaml(*arguments)]


def test_scalar_types_are_those_of_the_runtimes_header():
    header = files("executorch.exir") / "../include/executorch/runtime/core/portable_type/scalar_type.h"
    declared = re.findall(r"(\w+)\) /\* (\d+) \*/", header.read_text())
    assert {name: int(number) for name, number in declared} == {
        member.name: member.value for member in ScalarType
    }
    assert (ScalarType.Byte, ScalarType.Float, ScalarType.Bool) == (0, 6, 11)


def test_native_strings():
    assert ETKernelKeyOpArgMeta("x", "Float", (0,)).to_native_string() == "6;0"
    assert DEFAULT.to_native_string() == "default"
    assert ETKernelKey(FLOAT.arg_meta * 2, version=2).to_native_string() == "v2/6;0,1|6;0,1"


tensors = st.builds(
    ETKernelKeyOpArgMeta,
    st.just(""),
    st.sampled_from([member.name for member in ScalarType]),
    st.integers(0, 5).flatmap(lambda rank: st.permutations(range(rank))).map(tuple),
)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.just(DEFAULT) | st.builds(ETKernelKey, st.lists(tensors).map(tuple), st.just(False), st.integers(0, 9))
)
def test_keys_round_trip_through_their_native_strings(key):
    assert ETKernelKey.from_native_string(key.to_native_string()) == key


@pytest.mark.parametrize("text", ["", "v", "v1/6;0,", "v1/99;0", "v1/6;1", "v1/6;0|", "1/6;0"])
def test_a_bad_key_is_refused(text):
    with pytest.raises(PtekitError):
        ETKernelKey.from_native_string(text)


def test_arguments_that_share_an_alias_share_the_dtype():
    args = {"self": ("T1", "D0"), "other": ("T0", "D1"), "out": ("T1", "D0")}
    types = {"T0": ["Int", "Long"], "T1": ["Half", "Float"], "unused": ["Bool", "Byte"]}
    assert texts(args, types, {"D0": ["0"], "D1": [1, 0]}) == [
        "v1/5;0|3;1,0|5;0",
        "v1/5;0|4;1,0|5;0",
        "v1/6;0|3;1,0|6;0",
        "v1/6;0|4;1,0|6;0",
    ]


def test_single_and_inline_values():
    args = {"a": ("T0", []), "b": ("Bool", [0]), "c": (["Int", "Long"], (0,))}
    assert texts(args, {"T0": "Float"}, {}) == ["v1/6;|11;0|3;0", "v1/6;|11;0|4;0"]


def test_kernels_of_a_function_and_of_a_group():
    index = ETKernelIndex({NAME: {FLOAT: A}, NEG_OUT.func.name: {}})
    assert (
        index.get_kernels(NativeFunctionsGroup(NEG, None, None, NEG_OUT))
        == index.get_kernels(NEG)
        == {FLOAT: A}
    )
    assert (index.has_kernels(NEG), index.has_kernels(NEG_OUT), ETKernelIndex({}).has_kernels(NEG)) == (
        True,
        False,
        False,
    )


def test_backend_indices_give_default_keys():
    assert ETKernelIndex.from_backend_indices({DispatchKey.CPU: {NAME: A}}).index == {NAME: {DEFAULT: A}}
    index = ETKernelIndex({NAME: {FLOAT: A}})
    assert index.grow({DispatchKey.CPU: {NAME: B}}) is index
    assert index.index == {NAME: {FLOAT: A, DEFAULT: B}}


def test_merging_changes_neither_side():
    a, b = ETKernelIndex({NAME: {FLOAT: A, DEFAULT: A}}), ETKernelIndex({NAME: {DEFAULT: B}})
    merged = ETKernelIndex.merge_indices(a, b)
    assert merged.index == {NAME: {FLOAT: A, DEFAULT: B}}
    merged.index[NAME].clear()
    assert (a.index, b.index) == ({NAME: {FLOAT: A, DEFAULT: A}}, {NAME: {DEFAULT: B}})


def test_to_backend_index():
    assert ETKernelIndex({NAME: {DEFAULT: A}})._to_backend_index().get_kernel(NEG) == A
    for kernels, message in (
        ({FLOAT: A, DEFAULT: B}, "neg has 2 kernels"),
        ({FLOAT: A}, "neg has no default"),
    ):
        with pytest.raises(PtekitError, match=message):
            ETKernelIndex({NAME: kernels})._to_backend_index()


def test_lookup_takes_the_exact_key_else_the_default():
    exact, other = map(ETKernelKey.from_native_string, ("v1/6;0,1", "v1/7;0,1"))
    index = ETKernelIndex({NAME: {DEFAULT: B, FLOAT: A}})
    assert (index.lookup(NAME, exact), index.lookup(NAME, other)) == ((FLOAT, A), (DEFAULT, B))
    assert ETKernelIndex({NAME: {FLOAT: A}}).lookup(NAME, other) is None
