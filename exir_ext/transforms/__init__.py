"""Rewrites that any backend can use. Each changes an ExportedProgram in place and returns it.

They accept the ATen and the edge dialect, keep source lines and debug handles, and never write to a weight.
"""

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.transforms.auto_functionalized import remove_auto_functionalized
from ptekit.exir_ext.transforms.batch_norm import fold_batch_norm
from ptekit.exir_ext.transforms.buckets import tabulate_buckets
from ptekit.exir_ext.transforms.bytes_first import widen_bytes_first
from ptekit.exir_ext.transforms.clones import remove_clones
from ptekit.exir_ext.transforms.complex_numbers import split_complex_numbers
from ptekit.exir_ext.transforms.constant_folding import fold_constants
from ptekit.exir_ext.transforms.constant_sizes import fold_constant_sizes
from ptekit.exir_ext.transforms.conv_clamp import fuse_conv_with_clamp
from ptekit.exir_ext.transforms.dead_code import drop_dead_code
from ptekit.exir_ext.transforms.empty_parts import drop_empty_parts
from ptekit.exir_ext.transforms.experts import compute_experts_densely
from ptekit.exir_ext.transforms.gelu import fuse_tanh_gelu
from ptekit.exir_ext.transforms.grid_clamps import fold_clamps_into_grids
from ptekit.exir_ext.transforms.half_precision import compute_in_float32
from ptekit.exir_ext.transforms.linear import addmm_to_linear
from ptekit.exir_ext.transforms.llama_cache import adopt_llama_caches
from ptekit.exir_ext.transforms.local_scalar_dense import remove_local_scalar_dense
from ptekit.exir_ext.transforms.mean import mean_to_sum_div
from ptekit.exir_ext.transforms.positions import index_by_tensors
from ptekit.exir_ext.transforms.quantized_activations import adopt_quantized_activations
from ptekit.exir_ext.transforms.quantized_weights import adopt_quantized_weights
from ptekit.exir_ext.transforms.rms_norm import fuse_rms_norm
from ptekit.exir_ext.transforms.sensitive_calls import mark_sensitive_calls
from ptekit.exir_ext.transforms.transform import Transform, apply_transforms
from ptekit.exir_ext.transforms.uniform_images import broadcast_uniform_images
from ptekit.exir_ext.transforms.views import fuse_views

__all__ = [
    "Editor",
    "Transform",
    "addmm_to_linear",
    "adopt_llama_caches",
    "adopt_quantized_activations",
    "adopt_quantized_weights",
    "apply_transforms",
    "broadcast_uniform_images",
    "compute_experts_densely",
    "compute_in_float32",
    "drop_dead_code",
    "drop_empty_parts",
    "fold_batch_norm",
    "fold_clamps_into_grids",
    "fold_constant_sizes",
    "fold_constants",
    "fuse_conv_with_clamp",
    "fuse_rms_norm",
    "fuse_tanh_gelu",
    "fuse_views",
    "index_by_tensors",
    "mark_sensitive_calls",
    "mean_to_sum_div",
    "remove_auto_functionalized",
    "remove_clones",
    "remove_local_scalar_dense",
    "split_complex_numbers",
    "tabulate_buckets",
    "widen_bytes_first",
]
