"""Tiny seeded transformers models of photos, each with an image processor."""

import torch
import transformers

_LABELS = {"id2label": dict(enumerate(["cat", "cup", "sky", "rocket"]))}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_QUERIES = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 6,
}
_IN_PROPORTION = {"shortest_edge": 64, "longest_edge": 112}


def _resnet(stages=2, **settings):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * stages, depths=[1] * stages, layer_type="basic", **settings
    )


def resnet(**settings):
    model = transformers.ResNetForImageClassification(_resnet(**_LABELS, **settings))
    return model, transformers.ConvNextImageProcessor(size={"shortest_edge": 32})


def vit(**settings):
    config = transformers.ViTConfig(image_size=32, patch_size=8, **_LAYERS, **_LABELS, **settings)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return transformers.ViTForImageClassification(config), processor


def detr():
    config = transformers.DetrConfig(backbone_config=_resnet(), **_QUERIES, **_LABELS)
    return transformers.DetrForObjectDetection(config), transformers.DetrImageProcessor(size=_IN_PROPORTION)


def conditional_detr():
    config = transformers.ConditionalDetrConfig(backbone_config=_resnet(), **_QUERIES, **_LABELS)
    processor = transformers.ConditionalDetrImageProcessor(size=_IN_PROPORTION)
    return transformers.ConditionalDetrForObjectDetection(config), processor


def yolos():
    config = transformers.YolosConfig(image_size=[64, 96], num_detection_tokens=6, **_LAYERS, **_LABELS)
    return transformers.YolosForObjectDetection(config), transformers.YolosImageProcessor(size=_IN_PROPORTION)


def segformer():
    config = transformers.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=16,
        **_LABELS,
    )
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 64})
    return transformers.SegformerForSemanticSegmentation(config), processor


def panoptic_detr():
    backbone = _resnet(4, out_indices=[1, 2, 3, 4])
    config = transformers.DetrConfig(backbone_config=backbone, **{**_QUERIES, "d_model": 128}, **_LABELS)
    model = transformers.DetrForSegmentation(config)
    # A mask must have a confident class, so only two classes compete.
    model.detr.class_labels_classifier.bias.data[2:] = -10
    return model, transformers.DetrImageProcessor(size=_IN_PROPORTION)


def depth_anything():
    backbone = transformers.Dinov2Config(
        image_size=56,
        patch_size=14,
        out_indices=[1, 2],
        reshape_hidden_states=False,
        **{**_LAYERS, "num_hidden_layers": 2},
    )
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=16,
        reassemble_factors=[2, 0.5],
        neck_hidden_sizes=[8, 8],
        fusion_hidden_size=8,
        head_hidden_size=8,
    )
    processor = transformers.DPTImageProcessor(
        size={"height": 56, "width": 56}, keep_aspect_ratio=True, ensure_multiple_of=14
    )
    return transformers.DepthAnythingForDepthEstimation(config), processor


@torch.no_grad()
def seeded(build, **settings):
    """Returns a model and its processor. The weights are so large that the answer depends on the photo."""
    torch.manual_seed(0)
    model, processor = build(**settings)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    for name, weight in model.named_parameters():
        if "position" in name or "token" in name:
            weight.normal_()
    if isinstance(model, transformers.DetrForSegmentation):
        # The last channels are a query's attention, which is so faint that all queries would get one mask.
        model.mask_head.conv1.conv.weight[:, model.config.d_model :] *= 1000
    return model.eval(), processor


def saved(folder, build, **settings):
    """Saves a seeded model with its processor, and returns the folder."""
    for part in seeded(build, **settings):
        part.save_pretrained(folder)
    return folder
