"""The attributes of other libraries that the frontend replaces while it works."""

from ptekit.exir_ext.patches.patch import Patch

TORCH_LOAD = Patch(
    "torch:load",
    reason="`torch.export.load` calls it with `weights_only=False`, so a .pt2 could run any code.",
    reviewed="d57d33ac328a",
)
LOAD_STATE_DICT = Patch(
    "torch.nn:Module.load_state_dict",
    reason="timm skips the weights that do not fit a model, and has no way to ask which those were.",
    reviewed="128f811f0474",
)
OPEN_SAFETENSORS = Patch(
    "transformers.modeling_utils:safe_open",
    reason="transformers reads every weight into memory, and has no hook for one that stays in its file.",
    reviewed="17defb8fb5cb",
)
PLACE_WEIGHT = Patch(
    "transformers.core_model_loading:set_param_for_module",
    reason="transformers keeps each weight that it dequantizes from a GGUF file in memory, and has no hook.",
    reviewed="0c474ce3b9ae",
)
LOAD_GGUF = Patch(
    "transformers.modeling_gguf_pytorch_utils:load_gguf_checkpoint",
    reason="It holds every tensor in float32, so ptekit calls its processors for one tensor at a time.",
    reviewed="5db5a3fc71ae",
)
MODULE_FORWARD = Patch(
    "torch.nn:Module.forward",
    reason="`torch.export` traces only `forward`. A wrapper around another method would rename the weights.",
    reviewed="c0bac63d1c2b",
)
PIXEL_LIMIT = Patch(
    "PIL.Image:MAX_IMAGE_PIXELS",
    reason="Pillow's limit is below what phones take, and `Image.open` has no parameter for it.",
    reviewed="e4d768bdc6e1",
)
ROTARY_EMBEDDING = Patch(
    "transformers.models.llama.modeling_llama:apply_rotary_pos_emb",
    reason="No hook reaches the rotation, which one operator can do. Each architecture has its own copy.",
    reviewed="798b975a5893",
)
MASK_OF_CHOSEN_KEYS = Patch(
    "transformers.models.deepseek_v32.modeling_deepseek_v32:build_attention_mask_from_topk",
    reason="Its mask covers only the keys of one call. Each architecture with an indexer imports it by name.",
    reviewed="316eeee54eab",
)

# Each architecture with one of these recurrences has its own copy of the function.

CAUSAL_CONVOLUTION = Patch(
    "transformers.models.lfm2.modeling_lfm2:causal_conv1d_fn",
    reason="It takes no earlier inputs, and the cache that supplies them branches on the number of tokens.",
    reviewed="5d49846f65ed",
)
GATED_DELTA_RULE = Patch(
    "transformers.models.qwen3_5.modeling_qwen3_5:torch_chunk_gated_delta_rule",
    reason="It loops over chunks and over the rows of an inverse, so its trace has one length.",
    reviewed="e3c015fe5d87",
)
CHANNELWISE_DELTA_RULE = Patch(
    "transformers.models.kimi_linear.modeling_kimi_linear:chunk_kimi_delta_attention",
    reason="It loops over chunks and over the rows of an inverse, so its trace has one length.",
    reviewed="c0216e6cd55b",
)
STATE_SPACE_DUALITY = Patch(
    "transformers.models.mamba2.modeling_mamba2:mamba2_chunk_scan",
    reason="It pads even one token to a whole chunk, and branches on the padding.",
    reviewed="5b40fad9578d",
)
SELECTIVE_SCAN = Patch(
    "transformers.models.mamba.modeling_mamba:mamba_selective_scan",
    reason="It loops over the tokens, and cannot start from a state.",
    reviewed="2cb184d75752",
)
GATED_LINEAR_RECURRENCE = Patch(
    "transformers.models.recurrent_gemma.modeling_recurrent_gemma:RecurrentGemmaRglru._rnn_scan",
    reason="It loops over the tokens, and branches on their number.",
    reviewed="edcf0cbffabc",
)
LIGHTNING_ATTENTION = Patch(
    "transformers.models.minimax.modeling_minimax:MiniMaxLightningAttention.forward",
    reason="It loops over blocks or over tokens, and takes its state only from a cache of its own class.",
    reviewed="03c3f915c0c9",
)
PADDED_CONVOLUTION = Patch(
    "torch.nn:Conv1d.forward",
    reason="A layer that pads to be causal would put zeros in the place of the last call's inputs.",
    reviewed="91cbbd182f3c",
)
COUNTED_POSITIONS = Patch(
    "transformers.models.roberta.modeling_roberta:RobertaEmbeddings.create_position_ids_from_input_ids",
    reason="It skips the padding within a call, but counts that of earlier calls.",
    reviewed="37c89d33c77d",
)

# sentence-transformers loads each part of a model by name, and checks none of them.

MODEL_LOADER = Patch(
    "transformers:PreTrainedModel.from_pretrained",
    reason="It would fill missing weights with random numbers, and cannot be given a model that is loaded.",
    reviewed="808108545c49",
)
PROCESSOR_LOADER = Patch(
    "transformers:AutoProcessor.from_pretrained",
    reason="It would make an empty tokenizer for a model with none, and cannot be given a loaded one.",
    reviewed="eb60734946fa",
)
DENSE_CONFIG = Patch(
    "sentence_transformers.base.modules:Dense.load_config",
    reason="The library would put a Tanh in the place of an activation that is not PyTorch's.",
    reviewed="3cf548f569b0",
)
MODULE_FILE_DOWNLOAD = Patch(
    "sentence_transformers.util.file_io:hf_hub_download",
    reason="The library takes a file that it cannot fetch for one that the model lacks.",
    reviewed="31138cc637ea",
)
SENTENCE_PREPROCESS = Patch(
    "sentence_transformers:SentenceTransformer.preprocess",
    reason="`encode` takes only text, and a method's reference must be given the same tokens as the method.",
    reviewed="3c85b8b37381",
)
