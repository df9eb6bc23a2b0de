"""Mistakes that cannot be seen in an editor, and keys that ExecuTorch's generator must be able to read."""

import pytest
import yaml

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.kernels import KernelLibrary, Needs
from ptekit.exir_ext.kernels.keys import ETKernelKey

ENTRY = "- op: add.out\n  kernels:\n    - kernel_name: mine::add_out\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ENTRY.replace("  kernels", "\tkernels"), "Line 2 has a tab"),
        (ENTRY.replace("  kernels", "\xa0\xa0kernels"), "Line 2 has a no-break space"),
        (ENTRY.replace("name: ", "name:\xa0"), "Line 3 has a no-break space"),
        (ENTRY.replace("mine::add_out", "class::new"), "class is a keyword"),
        (f"- func: mine::f({'Tensor x, ' * 50_000}", "longer than the limit"),
        (f"- func: mine::f({'Tensor x, ' * 400}", "cannot read the schema"),
    ],
    ids=lambda text: text[:20],
)
def test_the_cause_is_named_briefly(text, cause, tmp_path):
    (path := tmp_path / "functions.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause) as raised:
        KernelLibrary().extended([path])
    assert len(str(raised.value)) < 1500


def test_a_call_without_tensors_has_the_key_that_executorch_writes():
    text = Needs({"executorch_prim::add.Scalar": [ETKernelKey()]}, []).selected_operators_yaml()
    assert yaml.safe_load(text)["et_kernel_metadata"] == {"executorch_prim::add.Scalar": ["v1"]}
    assert ETKernelKey.from_native_string("v1") == ETKernelKey()
