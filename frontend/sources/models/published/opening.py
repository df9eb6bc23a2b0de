"""Tells a checkpoint's format from its name and its settings."""

from pathlib import Path

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.sources.models.checkpoints import has_adapter, is_gguf, quantization_settings
from ptekit.frontend.sources.models.hubs import config_of, loading_from_hub
from ptekit.frontend.sources.models.published.adapters import Adapter
from ptekit.frontend.sources.models.published.checkpoint import Checkpoint, unreadable
from ptekit.frontend.sources.models.published.compressed import CompressedFolder
from ptekit.frontend.sources.models.published.folders import Folder
from ptekit.frontend.sources.models.published.gguf_file import GgufFile
from ptekit.frontend.sources.models.published.gptq import AwqFolder, GptqFolder
from ptekit.frontend.sources.models.published.torchao_folder import TorchaoFolder

# The reader of each `quant_method`.
_FOLDERS: dict[str, type[Folder]] = {
    "awq": AwqFolder,
    "compressed-tensors": CompressedFolder,
    "gptq": GptqFolder,
    "torchao": TorchaoFolder,
}


def open_checkpoint(name: str) -> Checkpoint | None:
    """Opens a hub's name or a path, and downloads no folder's weights. It returns None for plain floats."""
    with loading_from_hub("hf", name, pretrained=False):
        if not is_gguf(name) and has_adapter(name):
            return Adapter(name, open_base=_open_base)
        return _open_model(name)


def _open_base(name: str) -> Checkpoint:
    return _open_model(name) or Folder(name, config_of(name), settings={})


def _open_model(name: str) -> Checkpoint | None:
    if is_gguf(name):
        return GgufFile(name)
    if not Path(name, "config.json").exists() and (files := sorted(Path(name).glob("*.gguf"))):
        raise UsageError(f"hf:{name} is a folder of GGUF files: name one, as in hf:{files[0]}")
    config = config_of(name)
    settings = quantization_settings(config)
    if not settings:
        return None
    method = str(settings.get("quant_method", "an unnamed scheme")).lower()
    if method not in _FOLDERS:
        advice = f"It reads {', '.join(_FOLDERS)} and GGUF. Export the model that it was made from"
        raise unreadable(name, f"weights quantized by {method}", advice)
    return _FOLDERS[method](name, config, settings)
