"""Tiny speech models with seeded weights, and recordings for them."""

import json
import wave

import numpy as np
import transformers

from ptekit.tests.support.decoders import saved, small

TASK = "automatic-speech-recognition"
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *"ABCDEFGHIJ"]
# Whisper's timestamps are the tokens after it.
NO_TIMESTAMPS = 60
_ON_SAMPLES = {
    "conv_dim": [8, 8, 8],
    "conv_kernel": [10, 8, 8],
    "conv_stride": [5, 8, 8],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
_ON_FEATURES = {
    "wav2vec2-bert": (
        {"conv_depthwise_kernel_size": 3},
        transformers.SeamlessM4TFeatureExtractor,
    ),
    "parakeet_ctc": (
        {
            "encoder_config": {
                "hidden_size": 32,
                "intermediate_size": 48,
                "num_hidden_layers": 1,
                "num_attention_heads": 4,
                "num_mel_bins": 16,
                "subsampling_conv_channels": 8,
            }
        },
        lambda: transformers.ParakeetFeatureExtractor(feature_size=16),
    ),
}


def ctc_folder(family, folder, **settings):
    """Saves a CTC model with its feature extractor and its tokenizer."""
    sizes, extractor = _ON_FEATURES.get(family, (_ON_SAMPLES, transformers.Wav2Vec2FeatureExtractor))
    sizes = {"vocab_size": len(LETTERS), "num_hidden_layers": 1, **sizes, **settings}
    small(family, transformers.AutoModelForCTC, **sizes).save_pretrained(folder)
    extractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({letter: token for token, letter in enumerate(LETTERS)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    return folder


def whisper_folder(folder, **generation):
    """Saves a Whisper whose window is one second long, and returns it with its feature extractor."""
    model = small(
        "whisper",
        transformers.AutoModelForSpeechSeq2Seq,
        num_mel_bins=8,
        max_source_positions=50,
        max_target_positions=12,
        num_hidden_layers=1,
        decoder_layers=1,
        decoder_attention_heads=4,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        decoder_start_token_id=1,
    )
    settings = {
        "lang_to_id": {"<|en|>": 5, "<|de|>": 6},
        "task_to_id": {"transcribe": 7, "translate": 8},
        "forced_decoder_ids": [[1, None], [2, 7]],
        "no_timestamps_token_id": NO_TIMESTAMPS,
        "prev_sot_token_id": 4,
        "suppress_tokens": [*range(9), *range(30, NO_TIMESTAMPS + 1)],
        "begin_suppress_tokens": list(range(9, 20)),
    }
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=1, eos_token_id=2, pad_token_id=0, max_length=12, **settings | generation
    )
    extractor = transformers.WhisperFeatureExtractor(8, chunk_length=1)
    extractor.save_pretrained(folder)
    saved(model, folder)
    return model, extractor


def recording(path, seconds):
    """Writes noise whose loudness swells and fades, and returns its samples."""
    count = int(16_000 * seconds)
    noise = np.random.default_rng(0).uniform(-9000, 9000, count) * np.sin(np.arange(count) / 900) + 500
    samples = noise.astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return (samples / 2**15).astype(np.float32)
