"""`feature-extraction`: a text's vector, by the steps that a sentence-transformers model lists."""

from collections.abc import Callable
from typing import Any

import torch

from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.hubs import library_of, token_ids
from ptekit.frontend.tasks.prepared import Prepared, dynamic_lengths
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tasks.request import TaskRequest
from ptekit.frontend.tasks.source import Source, context_for, position_limit
from ptekit.frontend.tracing.modules import trace_module

_USUAL_CONTEXT = 512


def _total(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (x * weights).sum(1)


def _mean(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return _total(x, weights) / weights.sum(1).clamp(min=1e-9)


def _ranks(x: torch.Tensor) -> torch.Tensor:
    return torch.arange(x.shape[1])[:, None].float() + 1


def _last(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    ranks = _ranks(x) * mask
    return _total(x, (ranks - ranks.amax(1, keepdim=True) + 1).clamp(min=0) * mask)


# In the order in which several are joined. Each has its name, and its flag in older configurations.
_POOLINGS: dict[tuple[str, str], Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    ("cls", "cls_token"): lambda x, _: x[:, 0],
    ("max", "max_tokens"): lambda x, mask: (x * mask + (mask - 1) * 1e9).amax(1),
    ("mean", "mean_tokens"): _mean,
    ("mean_sqrt_len_tokens",) * 2: lambda x, mask: _total(x, mask) / mask.sum(1).clamp(min=1e-9).sqrt(),
    ("weightedmean", "weightedmean_tokens"): lambda x, mask: _mean(x, mask * _ranks(x)),
    ("lasttoken", "lasttoken"): _last,
}


class Embedder(torch.nn.Module):
    def __init__(self, model: Any, poolings: list[Any], steps: list[torch.nn.Module]) -> None:
        super().__init__()
        self.model, self.poolings, self.steps = model, poolings, torch.nn.Sequential(*steps)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x, weights = self.model(input_ids=tokens, attention_mask=mask)[0], mask[..., None].float()
        return self.steps(torch.cat([pool(x, weights) for pool in self.poolings], 1))


class Normalize(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (x * x).sum(1, keepdim=True).clamp(min=1e-24).rsqrt()


def prepare(request: TaskRequest) -> Prepared:
    source, transformers = request.source, library_of("hf")
    require(hasattr(source.config.get_text_config(), "vocab_size"), "it is no model of text")
    if request.wants_tokenizer:
        # A missing one shows before the weights are downloaded.
        source.tokenizer_files()
    poolings, steps = _steps(source)
    own, usage = (
        source.json_in(name) or {}
        for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    model = source.model(transformers.AutoModel).base_model
    require(model.main_input_name == "input_ids", "it is no model of text")
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    model.config.use_cache = False
    context = context_for(source, request.context, own.get("max_seq_length") or _USUAL_CONTEXT, _limit(model))
    example = token_ids(model.config, torch.empty(1, min(7, context), dtype=torch.int64))
    inputs, warnings = (example, torch.ones_like(example)), list[str]()
    shapes = dynamic_lengths(inputs, {0: context, 1: context})
    program = trace_module(Embedder(model, poolings, steps).eval(), inputs, shapes, warnings)

    calibration = request.calibration
    if request.texts:
        calibration = [(row, torch.ones_like(row)) for row in source.rows_of_lines(request.texts, context)]
    prefix = (usage.get("prompts") or {}).get(usage.get("default_prompt_name"), "")
    settings = {"prefix": prefix, "lower_case": bool(own.get("do_lower_case"))}
    record = TaskRecord(
        request.task, context, context, model.get_input_embeddings().num_embeddings, [], settings
    )
    unlisted = (
        "it has no modules.json of sentence-transformers, so its tokens are averaged, and not normalized"
    )
    warnings += [] if source.path_of("modules.json") else [unlisted]
    return Prepared({"forward": program}, record, {"get_max_seq_len": context}, {}, calibration, warnings)


def _limit(model: Any) -> int | None:
    """RoBERTa and its kin number their positions from beyond the padding token."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    skipped = getattr(table, "padding_idx", None)
    limit = position_limit(model.config)
    return limit and limit - (0 if skipped is None else skipped + 1)


def _steps(source: Source) -> tuple[list[Any], list[torch.nn.Module]]:
    """The poolings, and what follows them."""
    poolings, steps = [_mean], list[torch.nn.Module]()
    for entry in source.json_in("modules.json") or ():
        kind, folder = entry["type"].rpartition(".")[2], entry["path"]
        if kind == "Normalize":
            steps.append(Normalize())
        elif kind in ("Pooling", "Dense"):
            require(config := source.json_in(f"{folder}/config.json"), f"it lacks {folder}/config.json")
            if kind == "Pooling":
                poolings = _poolings(config)
            else:
                steps += _dense(source, folder, config)
        elif kind != "Transformer" or folder:
            raise Refusal(f"ptekit does not know its module {entry['type']}{folder and f' in {folder}'}")
    return poolings, steps


def _poolings(config: dict[str, Any]) -> list[Any]:
    require(
        config.get("include_prompt", True), "its pooling leaves out the prompt: give that a mask yourself"
    )
    flagged = [name for name, flag in _POOLINGS if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged
    by_name = {name: pool for (name, _), pool in _POOLINGS.items()}
    names = [named] if isinstance(named, str) else named
    require(names and set(names) <= by_name.keys(), f"ptekit does not know its pooling {named!r}")
    return [by_name[name] for name in names]


def _dense(source: Source, folder: str, config: dict[str, Any]) -> list[torch.nn.Module]:
    from safetensors.torch import load_file

    activation = getattr(torch.nn, config.get("activation_function", "Tanh").rpartition(".")[2], None)
    if not (activation and (path := source.path_of(f"{folder}/model.safetensors"))):
        raise Refusal(f"its module {folder} needs a model.safetensors, and an activation of torch.nn")
    layer = torch.nn.Linear(
        config["in_features"], config["out_features"], config.get("bias", True), device="meta"
    )
    weights = {name.removeprefix("linear."): weight.float() for name, weight in load_file(path).items()}
    layer.load_state_dict(weights, assign=True)
    return [layer, activation()]
