"""Real photos for detectors."""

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
