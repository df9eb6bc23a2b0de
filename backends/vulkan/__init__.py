"""Lowers to ExecuTorch's Vulkan runtime."""

from ptekit.backends.vulkan.backend import BACKEND, VulkanBackend, VulkanPartitioner

__all__ = ["BACKEND", "VulkanBackend", "VulkanPartitioner"]
