"""The status line of a long compilation, and the log of every one."""

import io
import sys
import threading

import pytest
import torch

import kcompile
from kcompile import progress
from kcompile.passes import pipeline


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def wait_for(self, words):
        with self.changed:
            assert self.changed.wait_for(lambda: words in self.getvalue(), timeout=60), self.getvalue()


class Notebook(Terminal):
    __module__ = "ipykernel.iostream"

    def isatty(self):
        return False


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.delenv("KCOMPILE_PROGRESS", raising=False)
    monkeypatch.setattr(progress, "PATIENCE", 0)


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_a_long_compilation_shows_its_stage_and_a_count(kind, impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := kind())
    threads, apply = threading.active_count(), pipeline.Fuse.apply
    monkeypatch.setattr(pipeline.Fuse, "apply", lambda *args: stream.wait_for(": fusing, pass ") or apply(*args))
    kcompile.compile(torch.nn.Tanh())(torch.ones(3))
    *_, last, erased, end = stream.getvalue().split("\r")
    assert last.startswith("kcompile: compiling Tanh.forward [") and erased.isspace() and not end
    assert threading.active_count() == threads


@pytest.mark.parametrize("stream, switch", [(io.StringIO(), "1"), (None, "1"), (Terminal(), "0")])
def test_nothing_is_drawn_into_a_file_or_when_it_is_switched_off(stream, switch, impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("KCOMPILE_PROGRESS", switch)
    threads = threading.active_count()
    with progress.compilation("f", "a test"):
        assert threading.active_count() == threads
    assert stream is None or not stream.getvalue()


def test_a_short_compilation_shows_nothing(impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Terminal())
    monkeypatch.setattr(progress, "PATIENCE", 3600)
    kcompile.compile(lambda x: x + 1)(torch.ones(3))
    assert not stream.getvalue()


def test_each_compilation_is_logged_with_its_reason_stages_and_cache_hits(caplog, monkeypatch):
    def logged(x):
        return (x * 1.2345).sin()

    monkeypatch.setattr(pipeline, "verify_each_pass", False)
    compiled, x = kcompile.compile(logged), torch.ones(3, requires_grad=True)
    with caplog.at_level("INFO", "kcompile"):
        for _ in range(2):
            compiled(x).sum().backward()
        compiled(torch.ones(5, requires_grad=True))
        kcompile.compile(logged)(x)
        with pytest.raises(kcompile.CompileError):
            kcompile.compile(lambda x: x.numpy())(x.detach())
    first, backward, second, again, failed = caplog.records
    assert first.getMessage().startswith("compiled logged in ") and first.reason == "the first call"
    assert set(first.stages) == {"tracing", "importing", "fusing", "scheduling", "generating code"}
    assert 0 < sum(first.stages.values()) <= first.seconds
    assert "logged_backward" in backward.getMessage() and [second.reason] == kcompile.recompilations(compiled)
    assert (first.cache_hits, again.cache_hits) == (0, 1) and "fusing" not in again.stages
    assert "1 of 1 found in the disk cache" in again.getMessage() and "failed to compile" in failed.getMessage()
