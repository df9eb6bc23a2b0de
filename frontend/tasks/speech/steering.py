"""Steers a runner's plain argmax to the tokens that transformers' `generate` would choose.

ExecuTorch's runner gives Whisper only its start token, and no runner reads the generation config. Left to
itself, the model may translate, write timestamps, or describe noises.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch

from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.tasks.decoders.generation_config import GREEDY

# For each token of a prompt, the tokens that may stand in its place.
Prompt = Sequence[Sequence[int]]


def prompt_of(model: Any, encoded: torch.Tensor) -> Prompt:
    """Asks `generate` which tokens it starts a short transcript with. A language may be open to detection."""
    transformers = library_of("hf")
    config = model.generation_config
    sequences: list[list[int]] = []

    def note_sequence(sequence: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sequences.append(sequence[0].tolist())
        return scores

    one_token = copy.deepcopy(config)
    one_token.update(max_new_tokens=1, max_length=None, min_length=0, min_new_tokens=None, **GREEDY)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        model.generate(
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(encoded),
            generation_config=one_token,
            logits_processor=[note_sequence],
            return_timestamps=False,
            force_unique_generate_call=True,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    languages = sorted(getattr(config, "lang_to_id", {}).values())
    forced = getattr(config, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None)
    chosen = {token for _, token in forced or ()} if getattr(config, "task", None) is None else set()

    def is_detected(token: int) -> bool:
        return token in languages and token not in chosen and getattr(config, "language", None) is None

    return [languages if is_detected(token) else [token] for token in sequences[0]]


class Steering(torch.nn.Module):
    """Gives what to add to the logits that follow a token.

    That is `margin` for the next token of the prompt. After the prompt, it is `-margin` for each token that
    the generation config suppresses.
    """

    biases: torch.Tensor
    row_after: torch.Tensor

    def __init__(self, prompt: Prompt, margin: float, generation: dict[str, Any], vocabulary: int) -> None:
        super().__init__()

        def bias(tokens: Collection[int], amount: float) -> torch.Tensor:
            return (
                torch.isin(torch.arange(vocabulary), torch.tensor(list(tokens), dtype=torch.int64)) * amount
            )

        suppressed = generation.get("suppress_tokens", [])
        first_suppressed = [*suppressed, *generation.get("begin_suppress_tokens", [])]
        rows = [bias(suppressed, -margin)]
        rows += [bias(choices, margin) for choices in prompt[1:]]
        rows.append(bias(first_suppressed, -margin))
        self.register_buffer("biases", torch.stack(rows))

        # An app that gives the prompt itself may choose another language or task.
        kinds = [list(generation.get(name, {}).values()) for name in ("lang_to_id", "task_to_id")]
        row_after = torch.zeros(vocabulary, dtype=torch.int64)
        for row, choices in enumerate(prompt, start=1):
            row_after[next((kind for kind in kinds if choices[0] in kind), list(choices))] = row
        self.register_buffer("row_after", row_after)

    @classmethod
    def of(cls, record: TaskRecord) -> Self:
        return cls(**record.settings["steering"], generation=record.generation, vocabulary=record.vocabulary)

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        return self.biases.index_select(0, self.row_after.index_select(0, token[0]))
