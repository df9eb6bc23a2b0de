"""Sparse attention, in which an indexer chooses the keys that each query sees, as in DeepSeek-V3.2.

An indexer chooses all the keys until there are more than its budget. So within such a context the attention
is plain, and the file needs neither the indexers nor their weights.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.patches import MASK_OF_CHOSEN_KEYS


class Indexers:
    """Takes a model's indexers out of it. `run` calls the model on a few tokens."""

    @torch.no_grad()
    def __init__(self, model: Any, run: Callable[[], object], context: int) -> None:
        self._python_modules: list[ModuleType] = []
        paths = {}
        for path, module in model.named_modules():
            python_module = sys.modules[type(module).__module__]
            if path.endswith(".indexer") and hasattr(python_module, MASK_OF_CHOSEN_KEYS.name):
                paths[module] = path
                if python_module not in self._python_modules:
                    self._python_modules.append(python_module)
        if not paths:
            return
        budget = _budget(model.config.get_text_config())
        require(
            context <= budget,
            f"its attention chooses among its keys beyond {budget} tokens, "
            f"so give a context of {budget} or less",
        )
        results: dict[torch.nn.Module, Any] = {}
        with ExitStack() as stack:
            for module in paths:
                stack.enter_context(
                    module.register_forward_hook(lambda indexer, _, result: results.update({indexer: result}))
                )
            run()
        for module, result in results.items():
            model.set_submodule(paths[module], _NoChoice(result))

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """Gives the layers that had an indexer an empty mask within the block."""
        with ExitStack() as stack:
            for python_module in self._python_modules:
                stack.enter_context(MASK_OF_CHOSEN_KEYS.applied(_empty_mask, on=python_module))
            yield


class _NoChoice(torch.nn.Module):
    """Returns an empty tensor for each that an indexer returned."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self._shapes = tree_map_only(torch.Tensor, lambda _: 0, result)

    def forward(self, *_: object, **__: object) -> Any:
        return tree_map_only(int, torch.empty, self._shapes)


def _empty_mask(*_: object, **__: object) -> torch.Tensor:
    return torch.empty(1, 1, 0, 0)


def _budget(config: Any) -> int:
    """Returns the number of keys that an indexer chooses, either singly or in blocks."""
    if blocks := getattr(config, "index_topk_blocks", None):
        return blocks * config.index_block_size
    if keys := getattr(config, "indexer_budget", None) or getattr(config, "index_topk", None):
        return keys
    raise Refusal("its attention chooses among its keys, and its config does not say how many")
