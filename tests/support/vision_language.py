"""Small models of images with text, with seeded weights and their processors."""

import string

import tokenizers
import torch
import transformers

_NAMED_TOKENS = {
    "image_token": "<image>",
    "video_token": "<video>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "start_image_token": "<boi>",
    "end_image_token": "<eoi>",
    "context_image_token": "<image>",
}
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SPECIAL = [
    "<pad>",
    "<s>",
    "</s>",
    "<image>",
    "<video>",
    "<boi>",
    "<eoi>",
    "<break>",
    "<user>",
    *_TILE_TOKENS,
]
_SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
TOKENS = [*_SPECIAL, *string.ascii_letters, *" \n.?<>,/_", *string.digits]
IMAGE_TOKEN = TOKENS.index("<image>")
TEXT = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
SQUARE = {"height": 16, "width": 16}


def template(marker="<image>"):
    return (
        "<s>{% for message in messages %}<user>{% for part in message.content %}"
        f"{{{{ '{marker}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endfor %}<user>"
    )


def tokenizer():
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    letters.decoder = tokenizers.decoders.Fuse()
    letters.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=dict(_NAMED_TOKENS),
    )


def seeded(family, text=(), vision=(), **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, text_config=TEXT | dict(text), vision_config=VISION | dict(vision), **settings
    )
    config.image_token_id = IMAGE_TOKEN
    model = transformers.AutoModelForImageTextToText.from_config(config)
    # The defaults leave biases at zero and norms at one, and make attention nearly uniform.
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) / 5
    return model.eval()


def llava():
    """Its processor resizes a photo's shorter side, and crops the middle."""
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 18}, crop_size=SQUARE)
    settings = {
        "patch_size": 4,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    processor = transformers.LlavaProcessor(images, tokenizer(), chat_template=template(), **settings)
    return seeded("llava"), processor


def idefics3():
    """Its processor cuts a photo into tiles, with text between them."""
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    processor = transformers.Idefics3Processor(images, tokenizer(), image_seq_len=4, chat_template=template())
    return seeded("idefics3", pad_token_id=0), processor


def gemma3():
    """An image's rows attend to one another in both directions, and one layer has a sliding window."""
    images = transformers.Gemma3ImageProcessor(size=SQUARE)
    processor = transformers.Gemma3Processor(images, tokenizer(), template("<boi>"), image_seq_length=4)
    text = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    return seeded("gemma3", text, mm_tokens_per_image=4), processor


def paligemma():
    """All of a prompt attends in both directions."""
    images = transformers.SiglipImageProcessor(size=SQUARE, image_seq_length=16)
    vision = {"projection_dim": 32, "vision_use_head": False}
    model = seeded("paligemma", vision=vision, projection_dim=32, hidden_size=32)
    return model, transformers.PaliGemmaProcessor(images, tokenizer())


def qwen(family="qwen2_vl", **vision):
    """The processor keeps a photo's proportions, and positions have three axes."""
    sizes = {"size": {"shortest_edge": 64, "longest_edge": 1024}, "patch_size": 4}
    processor = transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer(),
        transformers.Qwen2VLVideoProcessor(),
        chat_template=template("<boi><image><eoi>"),
    )
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 2, "embed_dim": 16, "num_heads": 2, "hidden_size": 32, "out_hidden_size": 32} | vision
    return seeded(family, text, vision), processor


def mistral3():
    """The processor keeps a photo's proportions, and puts a token after each row of patches."""
    images = transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
    tokens = {"image_token": "<image>", "image_break_token": "<break>", "image_end_token": "<eoi>"}
    processor = transformers.PixtralProcessor(
        images, tokenizer(), patch_size=4, spatial_merge_size=2, chat_template=template(), **tokens
    )
    return seeded("mistral3", vision={"head_dim": 8}), processor
