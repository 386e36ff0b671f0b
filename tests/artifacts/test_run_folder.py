import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.artifacts.report.history import History
from finetune.artifacts.run_folder import Journal, RunFolder
from tests.support.made_up_run import write_lines


@given(
    st.lists(st.sampled_from([0, 10, 40_000, 200_000]), max_size=8), st.integers(0, 9), st.sampled_from(["", '{"st'])
)
def test_a_cut_keeps_exactly_the_earlier_whole_lines(tmp_path_factory, lengths, step, torn):
    journal = Journal(tmp_path_factory.mktemp("journal") / "lines.jsonl")
    lines = [{"step": index, "samples": "é" * length} for index, length in enumerate(lengths, start=1)]
    for line in lines:
        journal.append(line)
    with journal.path.open("a") as file:
        file.write(torn)
    journal.cut_after(step)
    journal.append({"step": step + 1})
    assert list(journal) == [*lines[:step], {"step": step + 1}]


def test_lines_are_strict_json(tmp_path):
    journal = Journal(tmp_path / "lines.jsonl")
    journal.append({"loss": float("nan"), "losses": [1.0, float("inf")], "samples": ["undecodable \udcff"]})
    assert json.loads(journal.path.read_text()) == {
        "loss": None,
        "losses": [1.0, None],
        "samples": ["undecodable \udcff"],
    }


def test_the_best_step_is_the_first_with_the_lowest_finite_loss_in_the_report_too(tmp_path):
    folder = RunFolder(tmp_path)
    losses = [(0, 0.1), (1, math.nan), (2, 0.2), (3, None), (4, 0.5), (5, 0.5), (2, 0.9)]  # step 2 was scored twice
    write_lines(folder.validation.path, [{"step": step, "loss": loss} for step, loss in losses])
    assert folder.best_step([1, 3, 6]) is None
    for step in range(1, 6):
        folder.snapshot(step).mkdir(parents=True)
    assert folder.best_step(range(1, 6)) == History(tmp_path).best.step == 4


@pytest.mark.parametrize("size", [0, 4000, 20_000])
def test_amending_changes_the_last_line_alone_however_long(tmp_path, size):
    journal = RunFolder(tmp_path).metrics
    lines = [{"step": step, "samples": ["\udcff" + "\xe9" * size]} for step in (1, 2)]
    for line in lines:
        journal.append(line)
    journal.amend(2, "logged", {"a": 0.123456, "b": math.inf})
    journal.amend(2, "logged", {"a": 1})
    journal.append({"step": 3})
    assert list(journal) == [lines[0], lines[1] | {"logged": {"a": 1, "b": None}}, {"step": 3}]
