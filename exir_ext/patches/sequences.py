"""The functions that are replaced while a model is traced, so that a sequence's length stays dynamic.

A `TorchFunctionMode` would reach them too, but its frame would become the source line of every guard.
"""

from ptekit.exir_ext.patches.patch import Patch

RECURRENT_FUNCTIONS = Patch(
    "torch.nn.modules.rnn:_VF",
    reason="PyTorch finds a recurrent layer's shapes by running its steps, which fixes their number.",
    reviewed="a60ad005ddfe",
)
PACKING_FUNCTIONS = Patch(
    "torch.nn.utils.rnn:_VF",
    reason="A packed sequence cannot be traced, and PyTorch's error does not say that one is the cause.",
    reviewed="c6b89d42ec45",
)
ISTFT = Patch(
    "torch.functional:istft",
    reason="Its `length` is a plain integer, so a dynamic one would be fixed at the example's.",
    reviewed="2a2881ea7f77",
)
