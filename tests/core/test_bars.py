import io
import re
import sys
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from finetune.core import bars


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(bars, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def counts(text):
    return [re.fullmatch(r"Work: (\d+)/100 \[[ -~]+\]", line)[1] for line in text.split("\n")[:-1]]


def test_a_log_gets_a_plain_line_now_and_then_and_one_at_the_end(clock, capsys):
    with bars.bar(desc="Work", total=100, mininterval=0) as bar:
        for _ in range(100):
            clock.now += 1
            bar.update()
    assert counts(capsys.readouterr().err) == ["1", "31", "61", "91", "100"]


def test_a_message_is_not_followed_by_the_bar_again(clock, capsys):
    with bars.bar(desc="Work", total=100, mininterval=0) as bar:
        bar.update()
        capsys.readouterr()
        tqdm.write("A message", file=sys.stderr)
    assert capsys.readouterr().err == "A message\n"


@pytest.mark.parametrize("options", [{"delay": 5}, {"disable": True}])
def test_short_or_hidden_work_leaves_no_line(clock, capsys, options):
    with bars.bar(desc="Work", total=100, mininterval=0, **options) as bar:
        bar.update(100)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("screen", [{"isatty": lambda _: True}, {"__module__": "ipykernel.iostream"}])
def test_a_terminal_and_a_notebook_get_a_drawn_bar(monkeypatch, screen):
    monkeypatch.setattr(sys, "stderr", type("Screen", (io.StringIO,), screen)())
    with bars.bar(desc="Work", total=100) as bar:
        bar.update(100)
    assert "\rWork: 100%|" in sys.stderr.getvalue()
