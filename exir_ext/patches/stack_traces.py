"""Makes it cheap for tracing to record where each node came from."""

import inspect
import traceback
from contextlib import AbstractContextManager

from ptekit.exir_ext.patches.patch import Patch
from ptekit.exir_ext.torch_internals import stack_trace_anchors

CAPTURED_TRACEBACK = Patch(
    "torch.fx.proxy:CapturedTraceback",
    reason="It looks up the source of the whole stack for each node, which takes a quarter of a trace.",
    reviewed="d44ff6a1dea1",
)
FILTER_FRAMES = Patch(
    "torch.fx.proxy:TracerBase._filter_traceback_frames",
    reason="It is not replaced, but `_Stack` must keep each frame that it keeps.",
    reviewed="5e043e2ced65",
)


class _Stack:
    """Stands in for a captured traceback, and leaves out the frames that an export's tracer would drop."""

    @classmethod
    def extract(cls) -> "_Stack":
        return cls()

    def summary(self) -> traceback.StackSummary:
        anchors = stack_trace_anchors()
        frames = []
        # `traceback.walk_stack` would work out the line of every frame.
        frame = inspect.currentframe()
        while frame:
            file = frame.f_code.co_filename
            name = frame.f_code.co_name
            if name == "forward" or file.endswith("torch/__init__.py") or (file, name) in anchors:
                frames.append(traceback.FrameSummary(file, frame.f_lineno, name))
            frame = frame.f_back
        return traceback.StackSummary.from_list(frames[::-1])


def cheap_stack_traces() -> AbstractContextManager[None]:
    """Speeds up `torch.export.export` within the block. The nodes get the same stack traces."""
    return CAPTURED_TRACEBACK.applied(_Stack)
