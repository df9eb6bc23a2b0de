"""Image classifiers whose outputs depend on every layer."""

import timm
import torch
import torchvision

NAMES = ("resnet18", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0", "convnext_tiny")


def classifier(name, size=224):
    """Returns a pretrained resnet18, or another model with seeded weights in which every layer counts."""
    if name == "resnet18":
        return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.manual_seed(0)
    return calibrated(torchvision.models.get_model(name), size)


def calibrated(model, size=224):
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            if parameter_name.endswith("layer_scale"):
                parameter.uniform_(0.5, 1)
            elif parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) / 10)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
            elif isinstance(module, torch.nn.Linear):
                torch.nn.init.kaiming_normal_(module.weight)
        model.train()(torch.randn(8, 3, size, size))
    return model.eval()
