"""The methods that turn an image and tokens into the decoder's rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.tasks.vision_language.columns import Columns, find_columns
from ptekit.frontend.tasks.vision_language.observing import decoder_inputs, image_span, require_rows_alone
from ptekit.frontend.tasks.vision_language.prompts import DESCRIBE, View, asking, process
from ptekit.frontend.tasks.vision_language.recording import Recorder, Replay


class TokenEmbedding(torch.nn.Module):
    def __init__(self, model: Any, columns: Columns) -> None:
        super().__init__()
        self.table = model.get_input_embeddings()
        self._columns = columns

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._columns.after_text(self.table(tokens))


class VisionEncoder(Replay):
    """Normalizes an image whose levels go from 0 to 255, and returns its rows.

    `rows` are those of any image. The ones that are not marked in `is_feature` are tokens that the processor
    puts between an image's features, such as a line break.
    """

    def __init__(
        self,
        model: Any,
        recording: tuple[Graph, dict[str, torch.Tensor]],
        rows: torch.Tensor,
        is_feature: torch.Tensor,
        columns: Columns,
    ) -> None:
        super().__init__(model, *recording)
        self.columns = columns
        self.row_count, self._width = rows.shape
        self._has_separators = not is_feature.all()
        if self._has_separators:
            self.register_buffer("separators", rows[~is_feature])
            self.register_buffer("order", (~is_feature).int().argsort(stable=True).argsort())

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        rows = self.replay(image.float()[0]).reshape(-1, self._width)
        if self._has_separators:
            rows = torch.cat([rows, self.get_buffer("separators")]).index_select(0, self.get_buffer("order"))
        return self.columns.after_image(rows[None])


class ModelsImageRows(torch.nn.Module):
    """Takes the vision encoder's calls, and returns the rows that the model itself gives its decoder."""

    def __init__(self, model: Any, processor: Any, view: View, columns: Columns) -> None:
        super().__init__()
        self.model = model
        self._viewer = _Viewer(processor, view)
        self._columns = columns

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        inputs = self._viewer.inputs(image[0])
        span = image_span(inputs["input_ids"], self._viewer.view.token)
        return self._columns.after_image(decoder_inputs(self.model, inputs)["inputs_embeds"][:, span])


@dataclass(frozen=True)
class _Viewer:
    processor: Any
    view: View

    def inputs(self, image: torch.Tensor, **settings: Any) -> dict[str, Any]:
        return process(self.processor, asking(DESCRIBE), image, **self.view.settings, **settings)


@torch.no_grad()
def record_encoder(model: Any, processor: Any, view: View, image: torch.Tensor) -> VisionEncoder:
    """Records how the processor and the model make features of an image that has the view's size."""
    viewer = _Viewer(processor, view)
    inputs = viewer.inputs(image)
    is_image_token = inputs["input_ids"][0] == view.token
    width = model.get_input_embeddings().embedding_dim
    feature_count = int(is_image_token.sum())
    settings = _without_needless_padding(viewer, image, inputs)

    levels = image.float()
    recorder = Recorder(model, levels)
    with recorder.recording():
        recorded = viewer.inputs(levels, **settings)
        recorder.may_be_output = lambda x: x.numel() == feature_count * width
        given = decoder_inputs(model, inputs | recorded)
    require_rows_alone(given)
    rows = given["inputs_embeds"][0]
    recording = recorder.graph_of(rows[is_image_token])
    if recording is None:
        raise Refusal("no tensor that PyTorch computes from the image holds the rows of its image tokens")
    span = image_span(inputs["input_ids"], view.token)
    return VisionEncoder(
        model, recording, rows[span], is_image_token[span], find_columns(inputs, given, span)
    )


def _without_needless_padding(
    viewer: _Viewer, image: torch.Tensor, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the settings that turn padding off, if all that it does is to copy the image onto zeros."""
    if not getattr(viewer.processor.image_processor, "do_pad", False):
        return {}
    try:
        unpadded = viewer.inputs(image, do_pad=False)
    except UsageError:
        return {}
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    changes_nothing = all(value.equal(unpadded.get(name, value)) for name, value in tensors.items())
    return {"do_pad": False} if changes_nothing else {}
