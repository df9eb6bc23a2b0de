"""Offers Inductor one tile for each matmul and convolution, so that it has nothing to autotune."""

from collections.abc import Callable
from typing import Any

import sympy
import triton
from torch._inductor.choices import InductorChoices
from torch._inductor.heuristics.template import get_template_heuristic
from torch._inductor.heuristics.template.params import DictKernelTemplateParams
from torch._inductor.kernel_template_choice import KernelTemplateChoice
from torch._inductor.virtualized import V

from ptekit.backends.cuda.operators.sizes import example_size
from ptekit.backends.cuda.tuning.selection import PROBLEM_ID, TileSelector
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.backends.cuda.tuning.tiles import TilingProblem
from ptekit.exir_ext.graph.operators import arguments

_MATMUL_TEMPLATES = ("triton::mm", "triton::bmm")


class SingleTileChoices(InductorChoices):
    """Answers Inductor's requests for template configurations from a TileSelector."""

    def __init__(self, selector: TileSelector, tf32: bool) -> None:
        self._selector = selector
        self._tf32 = tf32

    def get_template_configs(
        self, kernel_inputs: Any, templates: list[Any], op_name: str, kwarg_overrides: Any = None
    ) -> list[Any]:
        """Returns the one choice for a matmul, and no choice for any other template."""
        template = next((template for template in templates if template.uid in _MATMUL_TEMPLATES), None)
        if template is None:
            return []
        layout = kernel_inputs.output_layout(flexible=False)
        m, n, k = kernel_inputs.mnk_symbolic()
        *bias_shapes, left_shape, right_shape = kernel_inputs.shapes_hinted()
        *_, left_strides, right_strides = kernel_inputs.strides_hinted()
        signature = Signature.of(
            ProblemKind.MATMUL,
            kernel_inputs.dtype(),
            self._tf32,
            left=left_shape,
            left_strides=left_strides,
            right=right_shape,
            right_strides=right_strides,
            bias=len(bias_shapes),
        )
        config = self._config(sympy.prod(layout.size[:-2]), m, n, k, signature)
        settings = config.kwargs | {
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
            "EVEN_K": V.graph.sizevars.statically_known_multiple_of(k, config.kwargs["BLOCK_K"]),
            "GROUP_M": 8,
            "ACC_TYPE": "tl.float32",
            "USE_FAST_ACCUM": False,
        }
        # Inductor's heuristic supplies the rest, such as the epilogue that adds the bias of `addmm`.
        heuristic = get_template_heuristic(template.uid, "cuda", op_name)
        choice = KernelTemplateChoice(
            template=template,
            params=DictKernelTemplateParams(settings),
            extra_kwargs=heuristic.get_extra_kwargs(kernel_inputs, op_name) | {"ALLOW_TF32": self._tf32},
            layout=layout,
            inputs=heuristic.adjust_kernel_inputs(kernel_inputs, op_name),
        ).choice
        return [choice] if choice else []

    def get_conv_configs(self, device_type: str | None = "cuda") -> Callable[..., list[Any]]:  # type: ignore[override]
        """Returns a function that gives the one configuration for the convolution being lowered."""
        args = arguments(V.graph.current_node)
        image = args["input"].meta["val"]
        weight = args["weight"].meta["val"]
        # The operands always have their channels last, so their shapes imply their strides.
        signature = Signature.of(
            ProblemKind.CONVOLUTION,
            image.dtype,
            self._tf32,
            image=[example_size(size) for size in image.shape],
            weight=[example_size(size) for size in weight.shape],
            stride=args["stride"],
            padding=args["padding"],
            groups=args["groups"],
        )
        return lambda m, n, k, dtype_size: [self._config(1, m, n, k, signature)]

    def _config(
        self, batch: sympy.Expr, m: sympy.Expr, n: sympy.Expr, k: sympy.Expr, signature: Signature
    ) -> triton.Config:
        batch, m, n, k = map(V.graph.sizevars.optimization_hint, (batch, m, n, k))
        problem = TilingProblem(batch, m, n, k, itemsize=signature.dtype.itemsize, key=str(signature))
        problem_id, tile = self._selector.select(problem)
        constants = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k, PROBLEM_ID: problem_id}
        return triton.Config(constants, num_warps=tile.warps, num_stages=tile.stages)
