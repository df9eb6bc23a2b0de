"""Small transformers models with seeded weights, and a tokenizer for them."""

import tokenizers
import torch
import transformers

WORDS = ["<pad>", "<s>", "</s>", "<user>", "<unk>", "<", ">", "user", *(f"w{number}" for number in range(88))]
_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

_DELTA_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_HEADS |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
# A family for each kind of recurrence, with its settings.
RECURRENT = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, **_DELTA_HEADS},
    "mamba": {"num_hidden_layers": 1, "state_size": 4},
    "mamba2": {"num_hidden_layers": 1, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8},
}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(map(reversed, enumerate(WORDS))), "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_special_tokens(WORDS[:5])
    template = "{{ bos_token }}<user> {{ messages[0].content }} <user>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def small(family, kind=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **_SIZES | settings))
    # The defaults leave biases at zero and norms at one, and make attention nearly uniform.
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) / 5
    return model.eval()


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return f"hf:{folder}"
