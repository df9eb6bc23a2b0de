"""Helps `torch.export` through code whose course depends on the values in a tensor, or says why it cannot."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any, TextIO, cast

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.patches.data_sizes import BATCHED_NMS, NMS, branch_sizes_from_one
from ptekit.exir_ext.patches.patch import Patch
from ptekit.frontend.eager.running import model_line

_FAKE_TENSOR_LOG = logging.getLogger("torch._subclasses.fake_tensor")


@contextmanager
def tracing_data_dependence() -> Iterator[None]:
    """Surrounds a call of `torch.export.export`."""
    try:
        with ExitStack() as stack:
            stack.enter_context(redirect_stderr(cast(TextIO, _WithoutGraphs(sys.stderr))))
            _FAKE_TENSOR_LOG.addFilter(_is_worth_logging)
            stack.callback(_FAKE_TENSOR_LOG.removeFilter, _is_worth_logging)
            stack.enter_context(branch_sizes_from_one())
            if "torchvision" in sys.modules:
                stack.enter_context(_code_replaced(NMS, _nms))
                stack.enter_context(_code_replaced(BATCHED_NMS, _batched_nms))
            yield
    except GuardOnDataDependentSymNode as error:
        raise PtekitError(
            "the model decides in Python on a value that depends on data, which tracing cannot follow"
            f"{model_line(error)}\nWrite a branch as torch.cond. For a size, state what holds before that "
            "line, as in torch._check(n >= 1) and torch._check(n <= 1000)"
        ) from error


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Rejects the traceback that PyTorch logs if an operator's shape depends on data, before it raises."""
    return not (record.exc_info and isinstance(record.exc_info[1], GuardOnDataDependentSymNode))


class _WithoutGraphs:
    """A stream that leaves out the unfinished graph that PyTorch prints, twice, before it raises."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_after_graph = False

    def write(self, text: str) -> int:
        is_graph = text.lstrip().startswith("def forward(self")
        is_left_out = is_graph or (self._is_after_graph and text == "\n")
        self._is_after_graph = is_graph
        return len(text) if is_left_out else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _code_replaced(patch: Patch, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces a function's code, and not its name, since a model has usually imported that already."""
    function = patch.original()
    code = function.__code__
    function.__code__ = replacement.__code__
    try:
        yield
    finally:
        function.__code__ = code


# These two run with the globals of torchvision's module, so they import what they need.


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    from ptekit.exir_ext.suppression import nms

    return nms(boxes, scores, iou_threshold)


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    from ptekit.exir_ext.suppression import nms

    return nms(boxes, scores, iou_threshold, idxs)
