"""Offers Inductor one tile for each matrix product and convolution, so that it has nothing to time."""

from collections.abc import Callable
from typing import Any

import sympy
import triton
from torch._inductor.choices import InductorChoices
from torch._inductor.heuristics.template import get_template_heuristic
from torch._inductor.heuristics.template.params import DictKernelTemplateParams
from torch._inductor.kernel_template_choice import KernelTemplateChoice
from torch._inductor.virtualized import V

from ptekit.backends.cuda.shapes import example_size
from ptekit.backends.cuda.signatures import Kind, Signature
from ptekit.backends.cuda.tiles import PROBLEM_ID, Problem, Tiling
from ptekit.exir_ext.graph.operators import arguments

_TEMPLATES = ("triton::mm", "triton::bmm")


class RuledChoices(InductorChoices):
    def __init__(self, tiling: Tiling, tf32: bool) -> None:
        self._tiling, self._tf32 = tiling, tf32

    def get_template_configs(
        self, kernel_inputs: Any, templates: list[Any], op_name: str, kwarg_overrides: Any = None
    ) -> list[Any]:
        template = next((template for template in templates if template.uid in _TEMPLATES), None)
        if template is None:
            return []
        layout, (m, n, k) = kernel_inputs.output_layout(flexible=False), kernel_inputs.mnk_symbolic()
        *bias, left, right = zip(kernel_inputs.shapes_hinted(), kernel_inputs.strides_hinted(), strict=True)
        operands = {"left": left[0], "left_strides": left[1], "right": right[0], "right_strides": right[1]}
        signature = Signature.of(Kind.PRODUCT, kernel_inputs.dtype(), self._tf32, **operands, bias=len(bias))
        config = self._config(sympy.prod(layout.size[:-2]), m, n, k, signature)
        settings = config.kwargs | {
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
            "EVEN_K": V.graph.sizevars.statically_known_multiple_of(k, config.kwargs["BLOCK_K"]),
            "GROUP_M": 8,
            "ACC_TYPE": "tl.float32",
            "USE_FAST_ACCUM": False,
        }
        # The heuristic supplies the bias of addmm, and such.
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
        """Its operands always have their channels last, so their shapes give their strides."""
        call = arguments(V.graph.current_node)
        image, weight = (call[name].meta["val"] for name in ("input", "weight"))
        signature = Signature.of(
            Kind.CONVOLUTION,
            image.dtype,
            self._tf32,
            image=[*map(example_size, image.shape)],
            weight=[*map(example_size, weight.shape)],
            **{name: call[name] for name in ("stride", "padding", "groups")},
        )
        return lambda m, n, k, dtype_size: [self._config(1, m, n, k, signature)]

    def _config(self, batch: Any, m: Any, n: Any, k: Any, signature: Signature) -> Any:
        batch, m, n, k = map(V.graph.sizevars.optimization_hint, (batch, m, n, k))
        number, tile = self._tiling.choose(
            Problem(batch, m, n, k, signature.dtype.itemsize, key=str(signature))
        )
        blocks = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k, PROBLEM_ID: number}
        return triton.Config(blocks, num_warps=tile.warps, num_stages=tile.stages)
