"""Detectors with seeded weights that behave like trained ones, and real photos for them."""

import torch
from skimage import data
from torch import nn


def photo(name, size=None):
    """Returns one of scikit-image's photos as a batch of one, from 0 to 1."""
    image = torch.from_numpy(getattr(data, name)()).permute(2, 0, 1)[None] / 255
    return (
        nn.functional.interpolate(image, size, mode="bilinear", antialias=True)
        if size
        else image.contiguous()
    )


@torch.no_grad()
def like_trained(model, images):
    """Scales each convolution so that its results on these images have the spread of a trained detector's.

    The scores then differ, thousands pass the threshold, and neighbouring boxes suppress each other.
    """

    def last_convolutions(head):
        if hasattr(head, "module_list"):
            return [
                [each for each in level.modules() if isinstance(each, nn.Conv2d)][-1]
                for level in head.module_list
            ]
        return [each for each in head.children() if isinstance(each, nn.Conv2d)]

    # The mean and the deviation of each layer's results. FCOS takes distances, which must be positive.
    targets = dict.fromkeys(last_convolutions(model.head.classification_head), (-4.0, 1.2))
    box_mean = 2.0 if hasattr(model.head.regression_head, "bbox_ctrness") else 0.0
    targets |= dict.fromkeys(last_convolutions(model.head.regression_head), (box_mean, 0.3))
    scaled = set()

    def scale(layer, _inputs, result):
        if layer in scaled:
            return result
        scaled.add(layer)
        mean, deviation = targets.get(layer, (0.0, 1.0))
        if layer.bias is not None:
            result = result - layer.bias[:, None, None]
        factor = deviation / result.square().mean().sqrt()
        layer.weight *= factor
        if layer.bias is None:
            return result * factor
        layer.bias.fill_(mean)
        return result * factor + mean

    hooks = [each.register_forward_hook(scale) for each in model.modules() if isinstance(each, nn.Conv2d)]
    model.eval()(list(images))
    for hook in hooks:
        hook.remove()
    return model
