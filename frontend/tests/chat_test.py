"""A chat of several turns in `ptekit run`, against transformers' `generate` on the same conversation."""

import json
import shutil

import pytest
from click.testing import CliRunner

import ptekit
from ptekit.frontend.cli import commands
from ptekit.frontend.tasks.base.session import Session
from ptekit.tests.support.commands import assert_refused, invoke, result_of
from ptekit.tests.support.decoders import WORDS, small, tokenizer

TEMPLATE = "{{ bos_token }}{% for m in messages %}<user> {{ m.content }} {% endfor %}<user>"
# Templates for reasoning models also drop a part of each earlier reply.
FORGETFUL = TEMPLATE.replace("m.content", "m.content.split()[-1] if m.role == 'assistant' else m.content")
PROMPTS = ["w1 w2 w3", "w4 w5", "w6"]
CONTEXT = 32


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    """Uses the interpreter, since starting the real runtime would take most of each test's time."""
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)


@pytest.fixture(scope="module")
def model():
    llama = small("llama", num_hidden_layers=1)
    llama.generation_config.suppress_tokens = list(range(8))
    return llama


@pytest.fixture(scope="module")
def program(model, tmp_path_factory):
    words = tokenizer()
    words.chat_template = TEMPLATE
    lowered = ptekit.lower(model, task="text-generation", context=CONTEXT, tokenizer=words)
    return lowered.save(tmp_path_factory.mktemp("chat") / "m.pte")[0]


@pytest.fixture
def calls(monkeypatch):
    """Lists the position and the tokens of each call to the file."""
    seen = []
    call = Session.call

    def spy(session, method, tokens, position):
        seen.append((position[0], tokens[0]))
        return call(session, method, tokens, position)

    monkeypatch.setattr(Session, "call", spy)
    return seen


def library_replies(model, template, messages=()):
    words = tokenizer()
    messages = list(messages)
    replies = []
    for prompt in PROMPTS:
        messages.append({"role": "user", "content": prompt})
        inputs = words.apply_chat_template(messages, chat_template=template, return_tensors="pt")
        replies.append(model.generate(**inputs, max_new_tokens=3)[0, -3:].tolist())
        messages.append({"role": "assistant", "content": words.decode(replies[-1])})
    return replies


def chatting(program, prompts=PROMPTS):
    return ["run", program, "--max-tokens", 3, *(word for prompt in prompts for word in ("--prompt", prompt))]


def replies_in(chat):
    return [turn["tokens"] for turn in chat["turns"]]


def test_repeated_prompts_are_turns_and_no_token_is_fed_twice(model, program, calls):
    chat = result_of(*chatting(program), "--system", "w9")
    assert replies_in(chat) == library_replies(model, TEMPLATE, [{"role": "system", "content": "w9"}])
    assert sum(len(tokens) for _, tokens in calls) == chat["tokens_used"] - 1


def test_the_cache_is_rewound_where_the_template_rewrites_a_reply(model, program, calls, tmp_path):
    shutil.copytree(program.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "m.chat_template.jinja").write_text(FORGETFUL)
    chat = result_of(*chatting(tmp_path / "m.pte"))
    assert replies_in(chat) == library_replies(model, FORGETFUL)
    # The first reply took three calls.
    assert calls[3][0] == chat["turns"][0]["prompt_tokens"]


def test_piped_lines_are_turns(model, program):
    lines = "\r\n\n".join(PROMPTS)
    result = CliRunner().invoke(commands, list(map(str, chatting(program, []))), input=lines)
    texts = map(tokenizer().decode, library_replies(model, TEMPLATE))
    assert result.stdout.startswith("\n\n".join([*texts, "ran on"])), result.output
    assert "3 turns at --max-tokens" in result.stdout


@pytest.mark.parametrize(
    ("words", "turns", "effect"),
    [(21, 2, "reply to turn 2 was cut short"), (22, 1, "turn 2 would bring the")],
)
def test_a_full_context_ends_the_chat_and_keeps_its_replies(program, words, turns, effect):
    result = invoke(*chatting(program, ["w1 w2 w3", "w4 " * words, "w5"]), "--json")
    chat = json.loads(result.stdout)
    assert (result.exit_code, len(chat["turns"])) == (2, turns)
    assert f"context of {CONTEXT} tokens is full" in chat["error"] and effect in chat["error"]


def test_a_special_tokens_name_stays_text_in_every_turn(program, calls):
    result_of(*chatting(program, ["<user> w1", "w2 \N{OBJECT REPLACEMENT CHARACTER} <user>"]))
    fed = " ".join(WORDS[token] for _, tokens in calls for token in tokens)
    assert fed.startswith("<s> <user> < user > w1 <user> ") and " <user> w2 <unk> < user > <user> " in fed


def test_what_is_no_chat_is_refused(program):
    assert_refused("and not with --raw", *chatting(program), "--raw")
    assert_refused("give it a --prompt", "run", program)
    assert_refused("not valid UTF-8", *chatting(program, ["w1", "\udcff"]))
