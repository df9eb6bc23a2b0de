"""A rule that is wrong about the runtime passes on the interpreter. The ledger is what stops it."""

import pytest
from torch import nn

import ptekit
from ptekit.backends.vulkan import BACKEND
from ptekit.backends.vulkan.kernels import KERNELS, window
from ptekit.backends.vulkan.ledger import tried_signatures
from ptekit.backends.vulkan.tests import operators_test
from ptekit.exir_ext.program.simulator import SimulatedMethod
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.models import randn, seeded
from ptekit.tests.support.runners import needs_vulkan_runtime, real_runtime, simulate

MODEL, X = seeded(nn.Conv2d(8, 8, 1, groups=2)), randn(1, 8, 5, 7)


@pytest.fixture
def wrong_about_groups(monkeypatch):
    monkeypatch.setattr(window, "can_group", lambda *_: True)


@pytest.mark.parametrize("case", ["conv, grouped pointwise", "conv, groups of 3", "conv, channel multiplier"])
def test_operator_tests_fail_if_any_groups_are_taken_to_work(wrong_about_groups, case):
    with pytest.raises(AssertionError, match=r"ledger lacks(.|\n)*grouped"):
        operators_test.test_operator(case, simulate)


def test_the_interpreter_alone_would_pass_it(wrong_about_groups):
    buffer = ptekit.lower(MODEL, (X,)).buffer
    assert_close(SimulatedMethod(buffer, {BACKEND.delegate_id: BACKEND.run_payload})(X), MODEL(X))


@needs_vulkan_runtime
def test_the_runtime_does_get_it_wrong(wrong_about_groups):
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_eager(real_runtime, ptekit.lower(MODEL, (X,)).buffer, MODEL, [X])


def cautions(path):
    ptekit.lower(MODEL, (X,)).save(path)
    (delegate,) = ptekit.inspect(path).methods[0].delegates
    return delegate.facts.cautions


def test_inspect_calls_it_untried(tmp_path, request):
    assert cautions(tmp_path / "right.pte") == []
    request.getfixturevalue("wrong_about_groups")
    (caution,) = cautions(tmp_path / "wrong.pte")
    assert "pointwise; grouped" in caution
    assert "untried" in str(ptekit.inspect(tmp_path / "wrong.pte"))


def test_every_kernel_has_run_on_the_real_runtime():
    assert {text.partition("(")[0] for text in tried_signatures()} == KERNELS.keys()
