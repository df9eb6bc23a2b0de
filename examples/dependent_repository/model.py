import torch


def model() -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    return torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), (torch.linspace(-1, 1, 6),)
