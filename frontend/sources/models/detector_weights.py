"""Scales a detector's random weights so that it behaves like a trained one.

As torchvision initializes them, a detector finds nothing, or gives every box the same score. Its detections
would then say nothing about a file.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The mean and the deviation of a layer's results. FCOS takes distances, which must be positive.
_HIDDEN = (0.0, 1.0)
_LOGITS = (-4.0, 1.2)
_OFFSETS = (0.0, 0.3)
_DISTANCES = (2.0, 0.3)
_PROBE_SIZE = (128, 128)


@torch.no_grad()
def scale_like_trained(model: Any) -> None:
    """Scales each convolution of a one-stage detector, in place, by its results on a random picture.

    The scores then differ, many pass the threshold, and neighbouring boxes suppress each other.
    """
    head = model.eval().head
    targets = dict.fromkeys(_last_convolutions(head.classification_head), _LOGITS)
    for_boxes = _DISTANCES if hasattr(head.regression_head, "bbox_ctrness") else _OFFSETS
    targets |= dict.fromkeys(_last_convolutions(head.regression_head), for_boxes)
    scaled = set()

    def scale(layer: Any, _inputs: Any, result: Tensor) -> Tensor:
        if layer in scaled:
            return result
        scaled.add(layer)
        mean, deviation = targets.get(layer, _HIDDEN)
        if layer.bias is not None:
            result = result - layer.bias[:, None, None]
            layer.bias.fill_(mean)
        # The factor is rounded, so that the weights do not depend on the processor's last digits.
        factor = float(f"{deviation / float(result.square().mean().sqrt()):.1e}")
        layer.weight *= factor
        return result * factor + mean

    hooks = [layer.register_forward_hook(scale) for layer in _convolutions(model)]
    features = model.backbone(
        model.transform.normalize(_picture(model.transform.fixed_size or _PROBE_SIZE))[None]
    )
    head([features] if isinstance(features, Tensor) else list(features.values()))
    for hook in hooks:
        hook.remove()


def _picture(size: tuple[int, int]) -> Tensor:
    """Returns random pixels that have broad patches of colour and a little grain, as a photo does."""
    patches = F.interpolate(torch.rand(1, 3, 6, 6), size)[0]
    return 0.9 * patches + 0.1 * torch.rand(3, *size)


def _convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


def _last_convolutions(head: Any) -> list[nn.Conv2d]:
    """Returns the layers that give a head's results. SSD has one for each level of features."""
    if hasattr(head, "module_list"):
        return [_convolutions(level)[-1] for level in head.module_list]
    return [layer for layer in head.children() if isinstance(layer, nn.Conv2d)]
