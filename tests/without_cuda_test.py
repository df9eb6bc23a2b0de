"""ptekit works where the CUDA backend's packages are not installed."""

from ptekit.tests.support.processes import python

HIDING = """
import importlib.metadata as metadata, sys

find = metadata.Distribution.discover
is_shown = lambda each: not each.name.startswith(("triton", "nvidia"))
metadata.Distribution.discover = staticmethod(lambda **wanted: filter(is_shown, find(**wanted)))
sys.modules["triton"] = sys.modules["elftools"] = None

import torch, ptekit

model, x = torch.nn.Linear(4, 4).eval(), (torch.ones(2, 4),)
print(ptekit.verify(ptekit.lower(model, x, "vulkan", require_full=True).save("m.pte")[0], model, x).passed)
ptekit.lower(model, x, "cuda")
"""


def test_without_its_packages_cuda_says_what_it_lacks_and_vulkan_works(tmp_path):
    done = python("-c", HIDING, cwd=tmp_path)
    assert done.stdout == "True\n", done.stderr
    assert "needs triton, nvidia-cuda-nvcc, nvidia-cuda-crt, nvidia-cuda-runtime, which it" in done.stderr
