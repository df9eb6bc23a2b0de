"""A sentence-transformers model as a module that takes tokens and a mask."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from ptekit.frontend.patches import SENTENCE_PREPROCESS
from ptekit.frontend.tasks.embedders.loading import sentence_library

# The dict that sentence-transformers' modules pass from one to the next.
Features = dict[str, Any]


def steps_of(model: Any) -> tuple[list[Any], Features]:
    """Returns the modules that `encode` runs for a text, in order, and the features given to the first."""
    library = sentence_library().base.modules
    calls: list[tuple[Any, Features]] = []

    def record(step: Any, args: tuple[Any, ...]) -> None:
        calls.append((step, dict(args[0])))

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, library.Module) and not isinstance(module, library.Router):
                stack.enter_context(module.register_forward_pre_hook(record))
        model.encode("a", show_progress_bar=False)
    _, first_features = calls[0]
    return [step for step, _ in calls], first_features


def is_static(step: Any) -> bool:
    """Says whether the module averages rows of a table, with no transformer."""
    return isinstance(step, sentence_library().sentence_transformer.modules.StaticEmbedding)


def _features(like: Mapping[str, Any], tokens: torch.Tensor, mask: torch.Tensor) -> Features:
    """Returns the features for these tokens, with the entries of `like` that are not tensors."""
    features = {name: value for name, value in like.items() if not torch.is_tensor(value)}
    if "token_type_ids" in like:
        features["token_type_ids"] = torch.zeros_like(tokens)
    return features | {"input_ids": tokens, "attention_mask": mask}


class ModuleChain(torch.nn.Module):
    """Runs the library's own modules, one after another."""

    def __init__(self, steps: Sequence[Any]) -> None:
        super().__init__()
        modules = sentence_library().sentence_transformer.modules
        first = _StaticMean(steps[0].embedding) if is_static(steps[0]) else steps[0]
        # The backbone is registered in place of its module, so that its layers have short names in options.
        self.model = first.model
        self._run_first = first.forward
        self.steps = torch.nn.ModuleList(
            _Pooling(step) if isinstance(step, modules.Pooling) else step for step in steps[1:]
        )

    def run(self, features: Features) -> Features:
        features = self._run_first(features)
        for step in self.steps:
            features = step(features)
        return features


class Embedder(ModuleChain):
    """Gives a text's vector. `like` has the features that the first module is given for some text."""

    def __init__(self, steps: Sequence[Any], like: Features, width: int | None) -> None:
        super().__init__(steps)
        self._like = like
        self._width = width

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vector = self.run(_features(self._like, tokens, mask))["sentence_embedding"]
        return vector if self._width is None else vector[..., : self._width]


class _StaticMean(torch.nn.Module):
    """Replaces the library's StaticEmbedding, which takes offsets in place of a mask."""

    def __init__(self, bag: torch.nn.EmbeddingBag) -> None:
        super().__init__()
        self.model = torch.nn.Embedding.from_pretrained(bag.weight)
        self._pooling = sentence_library().sentence_transformer.modules.Pooling(bag.embedding_dim)

    def forward(self, features: Features) -> Features:
        return self._pooling.forward(features | {"token_embeddings": self.model(features["input_ids"])})


class _Pooling(torch.nn.Module):
    """Pools with the library's module, but selects the tokens by masks, so that it stays on the GPU.

    The library's own selection branches on values to leave out a prompt, flips the mask to find the last
    token, and counts to one past the length for a weighted mean.
    """

    def __init__(self, pooling: Any) -> None:
        super().__init__()
        modes = pooling.pooling_mode
        self._modes = [modes] if isinstance(modes, str) else list(modes)
        self._includes_prompt = pooling.include_prompt
        self.poolings = torch.nn.ModuleList(
            type(pooling)(
                pooling.embedding_dimension, "mean" if mode in ("weightedmean", "lasttoken") else mode
            )
            for mode in self._modes
        )

    def forward(self, features: Features) -> Features:
        mask = features["attention_mask"].float()
        # The first token after any padding has rank 1.
        ranks = torch.arange(mask.shape[1]).float()[None] + 1 - mask.argmax(1, keepdim=True).float()
        if not self._includes_prompt and features.get("prompt_length"):
            mask = mask * (ranks > features["prompt_length"]).float()
        vectors = []
        for mode, pooling in zip(self._modes, self.poolings, strict=True):
            masked = features | {"attention_mask": mask}
            if mode == "weightedmean":
                masked["attention_mask"] = mask * ranks
            elif mode == "lasttoken":
                last_rank = (mask * ranks).amax(1, keepdim=True)
                masked["attention_mask"] = mask * (ranks == last_rank).float()
                masked.pop("token_weights_sum", None)
            vectors.append(pooling(masked)["sentence_embedding"])
        return features | {"sentence_embedding": torch.cat(vectors, -1)}


class Encode(torch.nn.Module):
    """The reference model for an Embedder: `SentenceTransformer.encode` does all but tokenizing."""

    def __init__(self, model: Any, like: Features) -> None:
        super().__init__()
        self.model = model
        self._like = like

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        features = _features(self._like, tokens, mask)
        if "offsets" in self._like:
            features |= {"input_ids": tokens[mask.bool()], "offsets": self._like["offsets"]}
        with SENTENCE_PREPROCESS.applied(lambda *_, **__: features, on=self.model):
            return self.model.encode([""], convert_to_tensor=True, show_progress_bar=False).clone()
