"""The configuration under which Inductor and Triton compile, whatever the caller has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# These are the only differences from Inductor's defaults.
INDUCTOR_OPTIONS = {
    # The runtime expects the kernels inside the library, and the weights outside it.
    "aot_inductor.embed_kernel_binary": True,
    "aot_inductor.link_libtorch": False,
    "aot_inductor.package_constants_in_so": False,
    # The runtime has no cuBLAS or cuDNN, so each matmul and convolution gets exactly one Triton template.
    "max_autotune_gemm": True,
    "max_autotune_gemm_backends": "TRITON",
    "max_autotune_conv_backends": "TRITON",
    "conv_1x1_as_mm": True,
    "triton.num_decompose_k_splits": 0,
    "force_layout_optimization": True,
    # The default of each of these would read a weight, allocate on the GPU or time something.
    "always_keep_tensor_constants": True,
    "joint_graph_constant_folding": False,
    "shape_padding": False,
    "benchmark_template_fusion": False,
    "autotune_local_cache": False,
    "triton.autotune_pointwise": False,
    # The patterns mostly lead to kernels of libtorch, and take seconds to prepare.
    "pattern_matcher": False,
    # The attention kernel is given its operands' strides as they were traced.
    "comprehensive_padding": False,
    # Two kernels that share only a position, such as the writes of keys and of values, become one.
    "score_fusion_memory_threshold": 8,
    # Fused kernels round where eager PyTorch rounds.
    "emulate_precision_casts": True,
    "compile_threads": 1,
}


@contextmanager
def default_settings(*, tf32: bool) -> Iterator[None]:
    """Sets aside what the caller has configured for `torch.compile`, which must not change the file."""
    from torch._inductor import config
    from triton import knobs

    entries: Any = config._config  # type: ignore[attr-defined]
    defaults = {
        name: entry.default for name, entry in entries.items() if not (entry.alias or entry.deprecated)
    }
    to_reset = {name: default for name, default in defaults.items() if getattr(config, name) != default}
    with ExitStack() as stack:
        stack.enter_context(config.patch(to_reset))
        # Templates read the TF32 setting from the flags of cuBLAS and cuDNN.
        flags: Any
        for flags in (torch.backends.cuda.matmul, torch.backends.cudnn):
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            flags.fp32_precision = "tf32" if tf32 else "ieee"
        # The other attention backends are kernels of libtorch, which the runtime lacks.
        stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH))
        # Line tables would put this machine's paths into the file.
        stack.enter_context(knobs.compilation.scope())
        knobs.compilation.disable_line_info = True
        # Triton warns that this default will change.
        stack.enter_context(knobs.language.scope())
        knobs.language.default_fp_fusion = True
        yield
