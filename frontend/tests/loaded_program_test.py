"""What happens around a loaded program: threads, forks, its files changing, and calls that are refused."""

import errno
import gc
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import ptekit
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.frontend.execution import snapshot
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.decoders import small, tokenizer
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.processes import open_files_in

ONES = torch.ones(4)
# With these a program has no delegate, so the wheel's runtime runs it.
ON_CPU = {"backend": "demo", "options": {"operator_allowlist": "aten.mm"}}


class Counter(nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        self.register_buffer("total", torch.full((4,), start))

    def forward(self, x):
        return x * 2, self.total.add_(1) * 1


def saved(path, *arguments, **settings):
    return ptekit.lower(*arguments, **settings).save(path)[0]


def count(program):
    return int(program(ONES)[1][0])


@pytest.fixture(scope="module", params=["runtime", "interpreter"])
def counters(request, tmp_path_factory):
    """The files of a counter from 0 and of one from 100, and the first loaded."""
    folder = tmp_path_factory.mktemp("counters")
    settings = ON_CPU if request.param == "runtime" else {"require_full": True}
    paths = [saved(folder / f"{start}.pte", Counter(start), (ONES,), **settings) for start in (0.0, 100.0)]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
        with ptekit.load(paths[0]) as program:
            assert request.param in program.runs_on.partition(",")[0]
            yield *paths, program


@pytest.fixture
def counter(counters):
    counters[2].reset()
    return counters[2]


def test_threads_get_their_own_answers_and_lose_no_update(counter):
    def call(number):
        doubled, total = counter(ONES * number)
        assert_close(doubled, ONES * 2 * number)
        return int(total[0])

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(call, range(200))) == list(range(1, 201))


def test_threads_that_reset_and_close(counters):
    program = ptekit.load(counters[1])

    def work(number):
        try:
            if number == 60:
                program.close()
            elif number % 7 == 0:
                program.reset()
            doubled, total = program(ONES * number)
        except ptekit.PtekitError as error:
            return str(error)
        assert torch.equal(doubled, ONES * 2 * number) and 100 < total[0] < 190
        return "right"

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(90))) == {"right", f"{counters[1]} is closed: load it again"}


def test_it_keeps_the_program_that_it_opened(counters, tmp_path, monkeypatch):
    first, second, _ = counters
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(tmp_path)
    path = shutil.copyfile(first, tmp_path / "m.pte")
    with ptekit.load("m.pte") as program:
        changes = (
            lambda: shutil.copyfile(second, path),
            lambda: path.write_bytes(b""),
            lambda: shutil.copyfile(second, tmp_path / "new").replace(path),
            path.unlink,
            lambda: os.chdir("/"),
        )
        for change in changes:
            change()
            assert count(program) == 1
            program.reset()
        assert first.stat().st_size in open_files_in(scratch)
    gc.collect()
    assert (open_files_in(scratch), list(scratch.iterdir())) == ([], [])


def test_a_file_that_is_replaced_while_it_is_opened(counters, tmp_path, monkeypatch):
    path = shutil.copyfile(counters[0], tmp_path / "m.pte")
    other = saved(tmp_path / "other.pte", {"negate": export(Function(torch.neg), ONES)})

    def inspect_and_replace(given):
        found = ptekit.inspect(given)
        if other.exists():
            other.replace(path)
        return found

    monkeypatch.setattr(snapshot, "inspect", inspect_and_replace)
    with ptekit.load(path) as program:
        assert program.methods == ["negate"]


def test_with_no_room_on_disk_the_copy_is_in_memory(counters, tmp_path, monkeypatch):
    def copy_unless_to_disk(source, target, copy=shutil.copyfile):
        if target.readlink().parent == tmp_path.resolve():
            raise OSError(errno.ENOSPC, "No space left on device")
        return copy(source, target)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(shutil, "copyfile", copy_unless_to_disk)
    with ptekit.load(counters[1]) as program:
        assert open_files_in(tmp_path) == []
        assert count(program) == 101


def in_forked_child(work):
    """What `work` returns there, or its error."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        signal.alarm(100)
        try:
            theirs.send(work())
        except ptekit.PtekitError as error:
            theirs.send(str(error))

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def test_a_forked_child_leaves_the_parents_state_alone(counter):
    assert count(counter) == 1

    def count_afresh_and_close():
        with counter:
            counter.reset()
            return count(counter), count(counter)

    assert in_forked_child(count_afresh_and_close) == (1, 2)
    inherited = in_forked_child(lambda: count(counter))
    assert inherited == 2 if counter.runner.interprets else "call reset()" in inherited
    assert count(counter) == 2


def test_a_fork_while_a_thread_calls_a_program_with_no_state(tmp_path):
    # PyTorch copies so many elements on several threads, which a forked child does not have.
    x = randn(100_000)
    is_calling = threading.Event()

    def keep_calling():
        for _ in range(50):
            assert torch.equal(program(x), -x)
            is_calling.set()

    path = saved(tmp_path / "m.pte", Function(torch.neg), (x,), **ON_CPU)
    with ptekit.load(path) as program, ThreadPoolExecutor(1) as pool:
        program(x)
        calling = pool.submit(keep_calling)
        is_calling.wait(60)
        assert in_forked_child(lambda: program(x)[:3].tolist()) == (-x[:3]).tolist()
        calling.result()


def test_methods_and_rejected_calls_leave_state_alone(tmp_path):
    class Summing(nn.Embedding):
        def __init__(self):
            super().__init__(10, 4)
            self.register_buffer("total", torch.zeros(1, 4))

        def forward(self, token):
            return self.total.add_(super().forward(token * 1)) * 2

    model, token = seeded(Summing()), torch.tensor([3])
    methods = {"forward": export(model, token), "other": export(Function(lambda x: x.sin() * 7), randn(64))}
    with ptekit.load(saved(tmp_path / "m.pte", methods, **ON_CPU)) as program:
        assert_close(program(token), model(token))
        with pytest.raises(CallRejected, match="rejected the call") as rejected:
            program(torch.tensor([500]))
        steps = program.inspection.method("forward").steps
        (failed,) = (step for step in steps if step.instruction == rejected.value.instruction)
        assert "embedding" in failed.name
        assert_close(program(token), model(token))
        assert_close(program.method("other")(randn(64)), randn(64).sin() * 7)
        assert_close(program(token), model(token))


def test_an_array_of_any_layout_is_written_to(tmp_path):
    array = torch.arange(4.0).numpy().astype(">f4")[::-1]
    path = saved(tmp_path / "m.pte", Function(lambda x: x.mul_(2) + 1), (ONES.clone(),))
    with ptekit.load(path) as program:
        assert (program(array).tolist(), array.tolist()) == ([7, 5, 3, 1], [6, 4, 2, 0])


def task_file(folder, model, task):
    return saved(folder / "m.pte", model, task=task, context=16, tokenizer=tokenizer())


@torch.no_grad()
def test_a_decoder_refuses_a_gap(tmp_path):
    model, tokens = small("llama", num_hidden_layers=1), torch.arange(10, 26)[None]
    expected = model(tokens).logits
    with ptekit.load(task_file(tmp_path, model, "text-generation")) as program:

        def feed(start, stop):
            assert_close(program(tokens[:, start:stop], torch.tensor([start])), expected[:, stop - 1])

        def assert_gap(start, filled):
            with pytest.raises(ptekit.PtekitError, match=f"position {start} would leave a gap.* {filled}$"):
                feed(start, start + 1)

        assert_gap(9, 0)
        feed(0, 6)
        assert_gap(7, 6)
        feed(6, 16)
        for start in (-1, 15):
            with pytest.raises(ptekit.PtekitError, match="outside the context of 16"):
                program(tokens[:, :2], torch.tensor([start]))
        feed(2, 3)
        assert_gap(6, 3)
        feed(3, 5)
        program.reset()
        assert_gap(1, 0)


@torch.no_grad()
def test_an_encoders_decoder_refuses_a_gap_in_either_cache(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_decoder_layers": 1, "d_kv": 8, "d_ff": 16}
    model = small("t5", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0, **sizes)
    text, reply = torch.arange(10, 15)[None], torch.tensor([[0, 20]])
    expected = model(text, decoder_input_ids=reply).logits
    with ptekit.load(task_file(tmp_path, model, "text2text-generation")) as program:
        encoded = program.method("encoder")(text)

        def decode(position, rows, start):
            token = reply[:, position : position + 1]
            return program.method("decoder")(token, torch.tensor([position]), rows, torch.tensor([start]))

        for call, cause in (
            ((0, encoded[:, 4:], 4), "encoded_position 4 would leave a gap"),
            ((1, encoded, 0), "position 1 would leave a gap"),
            ((0, encoded, 12), "5 encoded rows at encoded_position 12 would be outside"),
        ):
            with pytest.raises(ptekit.PtekitError, match=f"^{cause}"):
                decode(*call)
        assert_close(decode(0, encoded, 0), expected[:, 0])
        assert_close(decode(1, encoded[:, 4:], 4), expected[:, 1])
