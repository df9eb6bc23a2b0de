"""What `--runner react-native` adds to a task's file."""

import json

import pytest
import torch
import transformers
from executorch.runtime import Runtime
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import ptekit
from ptekit.frontend.export.react_native import chat_files, schema_method
from ptekit.tests.support.decoders import saved, small, tokenizer
from ptekit.tests.support.models import Function


def tensor(dtype, *shape):
    def axis(size):
        if isinstance(size, range):
            return {"kind": "range", "range": {"min": size[0], "max": size[-1], "step": 1}}
        return {"kind": "constant", "value": size}

    return {"kind": "Tensor", "dtype": dtype, "shape": [axis(size) for size in shape]}


def equal(*axes):
    dims = [dict(zip(("paramSide", "tensorIdx", "dimIdx"), axis, strict=True)) for axis in axes]
    return {"kind": "equality", "dims": dims}


@pytest.mark.parametrize("is_static", [False, True])
def test_an_embedder_declares_one_length_for_its_tokens_and_its_mask(tmp_path, is_static):
    if is_static:
        model = SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer(), embedding_dim=32)])
    else:
        model = saved(small("bert", transformers.AutoModel, num_hidden_layers=1), tmp_path)
    lowered = ptekit.lower(model, task="feature-extraction", context=16, runner="react-native")
    (schema,) = Runtime.get().load_program(lowered.buffer).load_method("get_model_schema").execute([])
    assert json.loads(schema) == {
        "forward": {
            "inputs": [tensor("int64", 1, range(1, 17))] * 2,
            "outputs": [tensor("float32", 1, 32)],
            "runtimeConstraints": [equal(("input", 0, 1), ("input", 1, 1))],
        }
    }


def test_an_output_joins_the_constraint_of_the_input_whose_length_it_has():
    length = {0: torch.export.Dim("length", min=3, max=9)}
    module = Function(lambda x: (x + 1, x.repeat(2) > 0))
    program = torch.export.export(module, (torch.ones(4),), dynamic_shapes=((length,),))
    assert json.loads(schema_method({"encode": program})["get_model_schema"])["encode"] == {
        "inputs": [tensor("float32", range(3, 10))],
        "outputs": [tensor("float32", range(3, 10)), tensor("bool", range(6, 19))],
        "runtimeConstraints": [equal(("input", 0, 0), ("output", 0, 0))],
    }


def test_a_dtype_that_the_library_lacks_is_refused():
    program = torch.export.export(Function(lambda x: x.half()), (torch.ones(4),))
    with pytest.raises(ptekit.PtekitError, match="has no float16 tensors, and output 0 of forward is one"):
        schema_method({"forward": program})


def test_the_chat_template_needs_no_variables_for_special_tokens():
    words = tokenizer()
    config = json.loads(chat_files(words)[".tokenizer_config.json"])
    bare = transformers.PreTrainedTokenizerFast(tokenizer_object=words.backend_tokenizer)
    chat = [{"role": "user", "content": "w1"}]
    found = bare.apply_chat_template(chat, chat_template=config["chat_template"], tokenize=False)
    assert (found, config["eos_token"]) == (words.apply_chat_template(chat, tokenize=False), "</s>")
