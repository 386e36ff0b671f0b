"""Following a run as it goes reads each line once, and gives the page that reading it whole gives."""

import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.artifacts.report import journal, sample_losses, write_report
from finetune.artifacts.report.history import History
from finetune.artifacts.report.page import write_history
from tests.support.made_up_run import update, write_lines


def updates(first, last, seed=0):
    rng = np.random.default_rng(seed)
    return [update(step, rng) for step in range(first, last + 1)]


def test_a_refresh_parses_only_the_new_lines(tmp_path, monkeypatch):
    write_lines(tmp_path / "metrics.jsonl", updates(1, 200))
    write_lines(tmp_path / "validation.jsonl", [{"step": 100, "loss": 1}])
    history, parsed, parse = History(tmp_path), [], journal.parse
    monkeypatch.setattr(journal, "parse", lambda data, kind: parsed.append(json.loads(data)) or parse(data, kind))
    for line in updates(201, 203):
        history.folder.metrics.append(line)
    history.update()
    assert [line["step"] for line in parsed] == [201, 202, 203] and history.step == 203


def test_the_page_does_not_depend_on_when_the_bytes_arrived(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_losses, "BLOCK", 32)
    monkeypatch.setattr(sample_losses, "MAX_MARKS", 32)
    lines = [json.dumps(line) for line in updates(1, 100)]
    whole = "\n".join([*lines[:50], "damaged", *lines[50:], ""]).encode()
    (path := tmp_path / "metrics.jsonl").write_bytes(whole)
    expected = write_report(tmp_path).read_bytes()
    assert b"Files with the highest loss" in expected and b"from line 51" in expected
    before_a_newline = st.sampled_from([at for at, byte in enumerate(whole) if byte == ord("\n")])

    @settings(max_examples=15)
    @given(st.lists(st.integers(0, len(whole)) | before_a_newline, max_size=5))
    def follow(ends):
        path.write_bytes(b"")
        history = History(tmp_path)
        for end in [*sorted(ends), len(whole)]:
            path.write_bytes(whole[:end])
            history.update()
            history.files.hardest(5)
        assert write_history(history).read_bytes() == expected

    follow()


def test_steps_that_were_cut_and_trained_again_count_once(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", updates(1, 60))
    history = History(tmp_path)
    history.folder.metrics.cut_after(40)
    for line in updates(41, 80, seed=1):
        history.folder.metrics.append(line)
    history.update()
    assert write_history(history).read_bytes() == write_report(tmp_path).read_bytes()
