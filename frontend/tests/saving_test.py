"""A name holds the old set of files or the new one, whatever happens meanwhile."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.files import write_together
from ptekit.tests.support.processes import open_files_in, python

NAMES = ("m.pte", "m.ptd")


@pytest.fixture
def old(tmp_path):
    for name in NAMES:
        (tmp_path / name).write_bytes(b"old")
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_concurrent_saves_take_turns(old, monkeypatch):
    replace, is_half_way = Path.replace, threading.Event()

    def dawdle(source, target):
        replace(source, target)
        if threading.current_thread() is first and not is_half_way.is_set():
            is_half_way.set()
            # Without a lock, the second save would be over by then.
            second.join(0.5)

    monkeypatch.setattr(Path, "replace", dawdle)
    first, second = (
        threading.Thread(target=write_together, args=[{old / name: text for name in NAMES}])
        for text in (b"1", b"2")
    )
    monkeypatch.setattr(second, "run", lambda run=second.run: (is_half_way.wait(), run()))
    for thread in (second, first):
        thread.start()
    for thread in (first, second):
        thread.join()
    assert contents(old) == dict.fromkeys(NAMES, b"2")


SIGNALLED = """
import os, pathlib, signal, sys
from ptekit.frontend.files import write_together
number, when = int(sys.argv[1]), sys.argv[2]
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
owner, name = (os, "fsync") if when == "writing" else (pathlib.Path, "replace")
original = getattr(owner, name)
setattr(owner, name, lambda *args: (original(*args), os.kill(os.getpid(), number)))
write_together({pathlib.Path("m.pte"): b"new", pathlib.Path("m.ptd"): b"new"})
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(("when", "expected"), [("writing", b"old"), ("renaming", b"new")])
def test_a_signal_leaves_one_whole_set_and_still_ends_the_process(old, number, when, expected):
    assert python("-c", SIGNALLED, str(int(number)), when, cwd=old).returncode == -number
    assert contents(old) == dict.fromkeys(NAMES, expected)


def test_a_rename_that_fails_is_undone(old, monkeypatch):
    replace = Path.replace

    def fail_on_the_last(source, target):
        if target.name == "samples.ptd":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_on_the_last)
    with pytest.raises(UsageError, match="Input/output error"):
        write_together({old / name: b"new" for name in (*NAMES, "fresh", "samples.ptd")})
    assert contents(old) == dict.fromkeys(NAMES, b"old")


def test_a_private_file_stays_private(old):
    (old / "m.pte").chmod(0o600)
    write_together({old / "m.pte": b"new"})
    assert (old / "m.pte").stat().st_mode & 0o777 == 0o600


STALLING = """
import time, torch
from ptekit.frontend.export import lowered
def model():
    lowered.Lowered.save = lambda *_, **__: (open("saving", "w").close(), time.sleep(600))
    return torch.nn.Linear(1000, 1000), (torch.ones(1, 1000),)
"""


def test_a_terminated_export_leaves_no_weights_behind(tmp_path):
    (tmp_path / "stalling.py").write_text(STALLING)
    (scratch := tmp_path / "scratch").mkdir()
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-m", "ptekit", "export", "stalling.py:model", "-o", "m.pte"]
    environment = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": search_path}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
        while not (tmp_path / "saving").exists() and process.poll() is None:
            time.sleep(0.1)
        # The weights are there, and have no name that even SIGKILL could leave behind.
        assert [size for size in open_files_in(scratch, process.pid) if size >= 4_000_000]
        assert not [path for path in scratch.rglob("*") if path.is_file()]
        process.terminate()
    assert (process.returncode, list(scratch.glob("ptekit-*"))) == (128 + signal.SIGTERM, [])


KILLED = """
import os, pathlib, signal, sys
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.frontend.files import write_together

def write_and_die(file):
    file.write(b"weights")
    print(len(os.listdir()), len(os.listdir(os.environ["TMPDIR"])), flush=True)
    os.killpg(0, int(sys.argv[1]))

os.setsid()
folder = ScratchFolder()
(folder.path / "kernel.cubin").write_bytes(b"code")
if not os.fork():
    own = ScratchFolder()
    sys.exit()
os.wait()
write_together({pathlib.Path("m.pte"): write_and_die})
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_process_leaves_no_folder_and_no_partial_file(old, tmp_path_factory, number):
    (scratch := tmp_path_factory.mktemp("temporary") / "a b*").mkdir()
    (others := scratch / "ptekit-of-another-process").mkdir()
    done = python("-c", KILLED, str(int(number)), cwd=old, TMPDIR=str(scratch))
    # The forked child's exit has removed its own folder, and not its parent's.
    assert (done.returncode, done.stdout) == (-number, "3 2\n"), done.stderr
    deadline = time.monotonic() + 20
    while len([*old.iterdir(), *scratch.iterdir()]) > 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (contents(old), list(scratch.iterdir())) == (dict.fromkeys(NAMES, b"old"), [others])
