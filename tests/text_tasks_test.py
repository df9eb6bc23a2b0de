"""Classification, entities, answers and ranking, against transformers' pipelines and `CrossEncoder`."""

import copy
from itertools import pairwise

import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder

import ptekit
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.records.reader import Records
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks import load_task
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.decoders import small
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.runners import on_each_runner

LETTERS = "abcdefghijklmnopqrstuvwxyzäß"
PIECES = [
    "[PAD]",
    "[CLS]",
    "[SEP]",
    "[UNK]",
    "[",
    "]",
    *LETTERS,
    *(f"##{letter}" for letter in LETTERS),
    "日",
]
CONTEXT = 24
TEXT = "Zoë 😀 aß in 日本"
LONG_TEXT = "the quick brown fox 😀 jumps over a lazy dog, and Zoë aß in 日本 every day"
TAGS = ["B-PER", "I-PER", "O", "B-LOC", "I-LOC"]
SMALL_BART = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_attention_heads": 4}


def tokenizer(*, has_types=True):
    """Returns a tokenizer like BERT's, in which most words have several tokens."""
    model = tokenizers.models.WordPiece(dict(map(reversed, enumerate(PIECES))), unk_token="[UNK]")
    pieces = tokenizers.Tokenizer(model)
    pieces.normalizer = tokenizers.normalizers.BertNormalizer(strip_accents=False)
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    pieces.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    pieces.decoder = tokenizers.decoders.WordPiece()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces,
        model_max_length=CONTEXT,
        model_input_names=["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])],
        **{f"{role}_token": f"[{role.upper()}]" for role in ("pad", "cls", "sep", "unk")},
    )


def headed(family, head, **settings):
    kind = getattr(transformers, f"AutoModelFor{head}")
    return small(family, kind, num_hidden_layers=1, **settings)


def saved(model, folder, **options):
    model.save_pretrained(folder)
    tokenizer(**options).save_pretrained(folder)
    return folder


def exported(model, task, folder, **settings):
    # The pinned runtime's one-call GELU is the tanh form.
    lowered = ptekit.lower(model, task=task, options={"exact_gelu": True}, **settings)
    assert (len(lowered.report.partitions), cpu_kernels(lowered.buffer)) == (1, []), lowered.report
    return lowered.save(folder / "m.pte")[0]


def assert_same_records(found, expected):
    scored = [record | {"score": pytest.approx(float(record["score"]), abs=1e-4)} for record in expected]
    assert expected and found == scored


def passages(*texts):
    return [argument for text in texts for argument in ("--passage", text)]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    model = headed("bert", "SequenceClassification", id2label=dict(enumerate(["no", "maybe", "yes"])))
    return model, exported(saved(model, folder), "text-classification", folder)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """Returns a model with BIO labels, and its file for react-native-executorch, which has BIOES labels."""
    model = headed("roberta", "TokenClassification", id2label=dict(enumerate(TAGS)), type_vocab_size=1)
    folder = tmp_path_factory.mktemp("tagger")
    return model, exported(
        model, "token-classification", folder, tokenizer=tokenizer(), runner="react-native"
    )


@pytest.fixture(scope="module")
def answerer(tmp_path_factory):
    model = headed("electra", "QuestionAnswering")
    folder = tmp_path_factory.mktemp("answerer")
    return model, exported(model, "question-answering", folder, tokenizer=tokenizer())


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    folder = saved(headed("bert", "SequenceClassification", num_labels=1), tmp_path_factory.mktemp("ranker"))
    model = CrossEncoder(str(folder), prompts={"query": "q "}, default_prompt_name="query")
    return model, exported(model, "text-ranking", folder)


@pytest.mark.parametrize("second", [[], ["ab c"]], ids=["text", "pair"])
def test_labels_are_the_pipelines(classifier, second):
    model, program = classifier
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer(), top_k=None)
    expected = pipeline([dict(zip(["text", "text_pair"], [TEXT, *second], strict=False))])[0]
    assert_same_records(result_of("run", program, "--prompt", TEXT, *passages(*second))["labels"], expected)


def test_a_special_tokens_name_stays_text(classifier):
    _, program = classifier
    named, spelled = (result_of("run", program, "--prompt", text) for text in ("a [SEP] b", "a [ sep ] b"))
    assert named == spelled


@on_each_runner
def test_a_padded_pair_gives_the_models_logits(classifier, run):
    model, program = classifier
    inputs = tokenizer()(TEXT, "ab", padding="max_length", return_tensors="pt")
    call = (inputs["input_ids"], inputs["attention_mask"], inputs["token_type_ids"])
    assert_close(run(program.read_bytes(), [call]), [model(**inputs).logits], 1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        # GPT-2 adds an embedding even for token type 0, and classifies its last token.
        ("gpt2", {"num_labels": 1, "problem_type": "regression"}),
        # BART classifies the last of a pair's end tokens.
        ("bart", {"problem_type": "multi_label_classification", "decoder_layers": 1, **SMALL_BART}),
    ],
)
def test_decoders_and_other_kinds_of_score(family, settings, tmp_path):
    model = headed(family, "SequenceClassification", **settings)
    words = tokenizer(has_types=family == "gpt2")
    program = exported(model, "text-classification", tmp_path, tokenizer=words)
    pipeline = transformers.pipeline("text-classification", model, tokenizer=words, top_k=None)
    found = result_of("run", program, "--prompt", TEXT, "--passage", "ab")["labels"]
    assert_same_records(found, pipeline([{"text": TEXT, "text_pair": "ab"}])[0])


@pytest.mark.parametrize("text", [TEXT, LONG_TEXT], ids=["short", "long"])
def test_entities_are_the_pipelines(tagger, text):
    model, program = tagger
    pipeline = transformers.pipeline("token-classification", model, tokenizer=tokenizer())
    found = result_of("run", program, "--prompt", text)
    assert_same_records(found["entities"], pipeline(text, aggregation_strategy="simple", stride=CONTEXT // 4))
    if text == TEXT:
        assert_same_records(found["tokens"], pipeline(text))
    else:
        assert found["entities"][-1]["start"] > len(text) * 3 / 4


@on_each_runner
def test_react_native_gets_labels_that_can_close_an_entity(tagger, run):
    model, program = tagger
    inputs = tokenizer(has_types=False)(TEXT, return_tensors="pt")
    labels = Records(PteFile.open(program)).labels
    assert labels[0] == "O" and sorted(labels[1:]) == [f"{tag}-{x}" for tag in "BEIS" for x in ("LOC", "PER")]
    sources = [TAGS.index(label.replace("S-", "B-").replace("E-", "I-")) for label in labels]
    call = (inputs["input_ids"], inputs["attention_mask"])
    assert_close(run(program.read_bytes(), [call]), [model(**inputs).logits[..., sources]], 1e-4)


def exhaustive_answer(model, question, passage):
    """Tries every span of the windows that the tokenizer itself makes, under the former pipeline's rules."""
    options = {"truncation": "only_second", "stride": CONTEXT // 2, "return_overflowing_tokens": True}
    answers = {}
    for window in tokenizer()(question, passage, **options).encodings:
        places = [place for place, sequence in enumerate(window.sequence_ids) if sequence == 1]
        outputs = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        starts, ends = (
            dict(zip([0, *places], x[0, [0, *places]].softmax(0).tolist(), strict=True)) for x in outputs[:2]
        )
        spans = [(starts[a] * ends[b], a, b) for a in places for b in places if 0 <= b - a < 15]
        for score, first, last in sorted(spans, reverse=True)[:12]:
            start, _ = window.word_to_chars(window.word_ids[first], 1)
            _, end = window.word_to_chars(window.word_ids[last], 1)
            span = {"answer": passage[start:end], "score": 0, "start": start, "end": end}
            answers.setdefault(span["answer"].lower(), span)["score"] += score
    return max(answers.values(), key=lambda span: span["score"])


@pytest.mark.parametrize("passage", [TEXT, LONG_TEXT], ids=["short", "long"])
def test_the_answer_is_the_best_span_of_all_windows(answerer, passage):
    model, program = answerer
    found = result_of("run", program, "--prompt", "who", "--passage", passage)
    del found["runner"]
    assert_same_records([found], [exhaustive_answer(model, "who", passage)])


def test_the_ranking_is_the_cross_encoders(ranker):
    model, program = ranker
    texts = ["ab", LONG_TEXT, TEXT]
    found = result_of("run", program, "--prompt", "fox", *passages(*texts))["ranking"]
    truncated = {passage["text"] for passage in found if passage.pop("truncated_tokens")}
    assert truncated == {LONG_TEXT}
    assert_same_records(found, model.rank("fox", texts, return_documents=True))


@pytest.mark.parametrize(
    ("fixture", "lines", "measure"),
    [
        ("classifier", ["ab", "ab\tcd"], "top-1 agreement"),
        ("tagger", [f"{TEXT}\tab"], "top-1 agreement"),
        ("answerer", [f"who\t{TEXT}", f"where\t{LONG_TEXT}"], "exact match"),
        ("ranker", [f"fox\tab\t{LONG_TEXT}"], "mean squared error"),
    ],
)
def test_verify_on_tells_the_model_from_another(fixture, lines, measure, request, tmp_path):
    model, program = request.getfixturevalue(fixture)
    data = tmp_path / ("texts.txt" if fixture == "tagger" else "pairs.tsv")
    data.write_text("\n".join(lines))
    accuracy = ptekit.verify(program, model, on=data, max_loss=1e-6).accuracy
    assert accuracy.measure == measure and accuracy.loss < 1e-6
    other = copy.deepcopy(model)
    *_, head = (module for module in other.modules() if isinstance(module, torch.nn.Linear))
    head.weight.data *= -1
    head.bias.data *= -1
    assert not ptekit.verify(program, other, on=data, max_loss=1e-6).passed


def test_verify_needs_no_tokenizer_to_know_the_inputs(answerer):
    model, program = answerer
    verification = ptekit.verify(program, model)
    assert verification.passed and not verification.unchecked, verification


def test_calibration_takes_pairs_as_lines_or_tuples(answerer):
    model, _ = answerer

    def calls(calibration):
        request = TaskRequest("question-answering", TaskModel(model, tokenizer()), calibration=calibration)
        return [[x.tolist() for x in call] for call in load_task(request.task).prepare(request).calibration]

    inputs = tokenizer()(["who"], [TEXT])
    expected = [[inputs[name] for name in ("input_ids", "attention_mask", "token_type_ids")]]
    assert calls(f"\nwho\t{TEXT}\n") == calls([("who", TEXT)]) == expected
    assert len(calls([("who", LONG_TEXT)])) > 2
    with pytest.raises(UsageError, match=r"line 2 of the calibration text: .* got no passages"):
        calls("who\tab\nwho")


def test_auto_holds_a_single_score_within_its_loss(ranker, tmp_path):
    model, _ = ranker
    words = LONG_TEXT.split()
    pairs = [(word, f"{following} {word}") for word, following in pairwise(words)]
    lowered = ptekit.lower(
        model, task="text-ranking", quantize="auto", options={"max_loss": 1e-4}, calibration=pairs
    )
    assert any(weight.encoding != "float32" for weight in lowered.report.weights)
    (program, *_) = lowered.save(tmp_path / "m.pte")
    assert 0 < ptekit.verify(program, model, on=pairs[:4], max_loss=1).accuracy.loss < 1e-4


@pytest.mark.parametrize(
    ("fixture", "arguments", "cause"),
    [
        ("classifier", ["--prompt", LONG_TEXT], "the file's context is 24"),
        ("classifier", ["--prompt", " "], "the prompt is empty"),
        ("classifier", ["--prompt", "a", *passages("b", "c")], "got 2 passages"),
        ("tagger", ["--prompt", "a", *passages("b")], "takes no --passage"),
        ("answerer", ["--prompt", "who"], "got no passages"),
        ("answerer", ["--prompt", "who", *passages("\N{ZERO WIDTH SPACE}")], "the passage has no tokens"),
        ("answerer", ["--prompt", LONG_TEXT, *passages(LONG_TEXT)], "the prompt leaves room for 0"),
        ("ranker", ["--prompt", "a", *passages("b", "\udcff")], "a passage is not valid UTF-8"),
    ],
)
def test_a_bad_query_is_refused(fixture, arguments, cause, request):
    assert_refused(cause, "run", request.getfixturevalue(fixture)[1], *arguments)


@pytest.mark.parametrize(
    ("head", "task", "cause"),
    [
        ("MaskedLM", "text-classification", "no weights for .*classifier"),
        ("MaskedLM", "text-ranking", "no weights for .*classifier"),
        ("MaskedLM", "question-answering", "no weights for qa_outputs"),
        # The weights of this head would load as the other's.
        ("SequenceClassification", "token-classification", "which is for text-classification"),
        ("SequenceClassification", "text-ranking", "it has 2 labels"),
    ],
)
def test_a_checkpoint_without_the_tasks_head_is_refused(head, task, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        ptekit.lower(saved(headed("bert", head), tmp_path), task=task)


def test_the_context_allows_for_robertas_position_offset():
    model = headed("roberta", "TokenClassification", max_position_embeddings=10, pad_token_id=1)
    with pytest.raises(UsageError, match="beyond the 8 positions"):
        ptekit.lower(model, task="token-classification", tokenizer=tokenizer(), context=9)
