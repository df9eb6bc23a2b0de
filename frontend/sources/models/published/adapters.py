"""A PEFT adapter, merged into the weights of its base."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.offload.lazy_tensor import LazyTensor, in_memory, set_aside
from ptekit.exir_ext.offload.mapped_files import Spill
from ptekit.frontend.sources.models.checkpoints import Mismatch, has_adapter
from ptekit.frontend.sources.models.downloads import json_in, optional_file
from ptekit.frontend.sources.models.published.checkpoint import Checkpoint, library_for, unreadable
from ptekit.frontend.sources.models.published.shards import WEIGHTS_FILES
from ptekit.frontend.sources.models.published.tensors import QuantizedTensor
from ptekit.frontend.sources.models.transformers_calls import example_inputs, main_input

# Merging changes only the order of float32 sums. This is relative to the largest output.
_MOST_MERGING_ERROR = 1e-4


class Adapter(Checkpoint):
    """`open_base` opens the base by its name, without any adapter that is beside it."""

    def __init__(self, name: str, open_base: Callable[[str], Checkpoint]) -> None:
        self.name = name
        self._peft = library_for(name, "peft")
        settings = json_in(name, "adapter_config.json")
        method = settings.get("peft_type")
        if method not in self._peft.PEFT_TYPE_TO_CONFIG_MAPPING:
            raise unreadable(name, f"a PEFT adapter of the type {method}", "Save the model with it merged")
        self._settings = self._peft.PeftConfig.from_pretrained(name)
        if self._settings.is_prompt_learning or settings.get("alora_invocation_tokens"):
            kind = method if self._settings.is_prompt_learning else "activated LoRA"
            raise UsageError(f"hf:{name} is a PEFT adapter for {kind}, which cannot be merged into weights")
        self._base = open_base(self._find_base())
        self.config = self._base.config
        self.remarks = [f"a {method} adapter, merged into its base", *self._base.remarks]

    @torch.no_grad()
    def load(self, auto_class: Any, spill: Spill | None) -> Any:
        model = self._base.load(auto_class, spill)
        with warnings.catch_warnings():
            # peft warns of tied and missing weights, which are dealt with here.
            warnings.filterwarnings("ignore", module="peft")
            return self._merged_into(model, spill)

    def _merged_into(self, model: Any, spill: Spill | None) -> Any:
        saved = self._peft.load_peft_weights(self.name, device="cpu")
        _make_room_for_new_tokens(model, saved)
        adapted = self._peft.PeftModel(model, self._settings)
        self._require_fit(adapted, saved)
        self._peft.set_peft_model_state_dict(adapted, saved)
        inputs = example_inputs(model, main_input(model))
        expected = adapted.eval()(**inputs)[0]

        self._untie_adapted_weights(adapted)
        self._merge_layers(adapted, spill)
        merged = adapted.merge_and_unload()
        error = float((merged(**inputs)[0] - expected).abs().max() / expected.abs().max())
        if not error <= _MOST_MERGING_ERROR:
            raise UsageError(f"merging the adapter hf:{self.name} changes the model's outputs by {error:.1e}")
        return merged

    def quantized_tensors(self) -> Iterator[QuantizedTensor]:
        return self._base.quantized_tensors()

    def tokenizer(self) -> Any:
        if any(optional_file(self.name, file) for file in ("tokenizer_config.json", "tokenizer.json")):
            return self.name
        return self._base.tokenizer()

    def _find_base(self) -> str:
        """Returns the adapter's own folder if that holds a whole model, and else the base that it names."""
        files = [f"{file}{suffix}" for file in WEIGHTS_FILES for suffix in ("", ".index.json")]
        if any(os.path.isfile(os.path.join(self.name, file)) for file in files):
            return self.name
        base = self._settings.base_model_name_or_path
        advice = "set base_model_name_or_path in its adapter_config.json"
        if not base:
            raise UsageError(f"the adapter hf:{self.name} names no base: {advice}")
        if base.startswith(("/", ".")) and not os.path.exists(base):
            raise UsageError(f"the base of the adapter hf:{self.name} is {base}, which is not here: {advice}")
        if has_adapter(base):
            raise UsageError(f"the base of the adapter hf:{self.name} is another adapter, {base}: merge that")
        if self._settings.revision and not os.path.exists(base):
            import huggingface_hub

            wanted = ["*.json", "*.jinja", "*.txt", "*.model", "*.safetensors"]
            return huggingface_hub.snapshot_download(
                base, revision=self._settings.revision, allow_patterns=wanted
            )
        return base

    def _require_fit(self, adapted: Any, saved: dict[str, torch.Tensor]) -> None:
        """Refuses saved tensors that the adapter lacks, and the reverse. peft would only warn of either."""
        needed = self._peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        # An adapter may also hold whole layers of its base, such as an embedding with new tokens.
        known = needed.keys() | adapted.state_dict().keys()
        mismatch = Mismatch(missing=sorted(needed.keys() - saved.keys()), unused=sorted(saved.keys() - known))
        if mismatch:
            raise mismatch.error(f"hf:{self.name}", adapted.get_base_model())

    def _merge_layers(self, adapted: Any, spill: Spill | None) -> None:
        """Merges one layer at a time, since a lazy weight comes into memory when it is written to."""
        for module in adapted.modules():
            if isinstance(module, self._peft.tuners.tuners_utils.BaseTunerLayer):
                module.merge()
                for weight in module.parameters():
                    if isinstance(weight, LazyTensor):
                        set_aside(weight, spill)

    def _untie_adapted_weights(self, adapted: Any) -> None:
        """Copies each adapted weight that another layer shares, which merging would otherwise change too."""
        everywhere = [id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False)]
        for module in adapted.modules():
            layer = getattr(module, "base_layer", None)
            weight = getattr(layer, "weight", None)
            if layer is not None and weight is not None and everywhere.count(id(weight)) > 1:
                layer.weight = torch.nn.Parameter(weight.clone())


def _make_room_for_new_tokens(model: Any, saved: dict[str, torch.Tensor]) -> None:
    """Resizes the vocabulary to that of the adapter's own embedding, if it has one."""
    table = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is table)
    suffixes = (f"{path}.weight", f"{path}.base_layer.weight")
    for name, weight in saved.items():
        if name.endswith(suffixes) and len(weight) != len(table.weight):
            _read_table(model)
            model.resize_token_embeddings(len(weight), mean_resizing=False)


def _read_table(model: Any) -> None:
    """Brings the embedding's weight into memory, since a lazy one cannot change its shape. Ties are kept."""
    lazy = model.get_input_embeddings().weight
    read = torch.nn.Parameter(in_memory(lazy))
    for module in model.modules():
        if getattr(module, "weight", None) is lazy:
            module.weight = read
