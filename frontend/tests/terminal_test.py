"""Progress on a terminal."""

import io
import sys
from types import SimpleNamespace

from ptekit.exir_ext.channels import advance, announce, warn_early
from ptekit.frontend.commands.terminal import working


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_path_is_not_taken_for_markup(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with working(debug=False):
        announce("loading [/old]/model.py")
        warn_early("skipping float32[bold]")
    assert "skipping float32[bold]" in terminal.getvalue()


def test_a_long_job_shows_a_bar_beside_its_step(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with working(debug=False):
        advance(0.5)
        announce("quantizing")
    assert "━" in terminal.getvalue() and "50% quantizing" in terminal.getvalue()


def test_the_time_left_follows_from_the_pace_so_far(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr("ptekit.frontend.commands.terminal.time", clock)
    with working(debug=False):
        advance(0.0)
        clock.monotonic = lambda: 130
        advance(0.25)
    assert "(1:30 left)" in terminal.getvalue()
