"""`finetune report` with several runs."""

import json
import shutil
from pathlib import Path

import pytest

from finetune.artifacts.report.charts import comparison_charts
from finetune.artifacts.report.differences import differences, unlike_measures
from finetune.artifacts.report.history import History
from finetune.artifacts.run_names import named_runs
from finetune.cli import main
from tests.support.made_up_run import make_experts_run, make_sound_run, write_lines


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    make_experts_run(root / "slow", steps=100)
    make_experts_run(root / "fast", steps=100, lr=2e-4)
    return root


@pytest.fixture
def runs(made, tmp_path):
    return [shutil.copytree(made / name, tmp_path / name) for name in ("slow", "fast")]


def test_the_page_goes_to_the_first_run_and_leaves_its_report_alone(runs, capsys):
    (runs[0] / "report.html").write_text("its own")
    for _ in range(2):
        assert main(["report", *map(str, runs)]) == 0
    assert capsys.readouterr().out.split() == [str(runs[0] / "comparison.html")] * 2
    assert (runs[0] / "report.html").read_text() == "its own"
    assert 'src="../fast/samples/100-0.mp4"' in (runs[0] / "comparison.html").read_text(encoding="utf-8")


def test_one_run_s_page_may_be_written_elsewhere(runs, tmp_path):
    assert main(["report", str(runs[0]), "--output", str(tmp_path / "pages/slow.html")]) == 0
    assert 'src="../slow/samples/100-0.mp4"' in (tmp_path / "pages/slow.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("slow fast --output fast/recipe.yaml", "would be lost"),
        ("slow --output fast/recipe.yaml", "would be lost"),
        ("slow fast --output fast", "is a folder"),
        ("slow fast/../slow", "named twice"),
        ("slow missing", "missing has no status.json"),
    ],
)
def test_wrong_input_is_refused_and_loses_nothing(runs, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert main(["report", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_runs_are_named_by_as_much_of_their_path_as_tells_them_apart():
    assert list(named_runs([Path("a/run"), Path("b/run"), Path("b/other")])) == ["a/run", "b/run", "other"]


def test_a_run_keeps_its_colour_in_a_chart_that_another_is_missing_from(runs):
    (runs[0] / "validation.jsonl").unlink()
    charts = comparison_charts({run.name: History(run) for run in runs})
    curves = {chart.title: [(curve.name, curve.colour) for curve in chart.curves] for chart in charts}
    assert curves["Held-out loss"] == [("fast", 1)]
    assert curves["Training loss, low noise"] == [("slow", 0), ("fast", 1)]


def test_held_out_losses_that_measure_unlike_things_are_said_to(runs):
    def identify(run, held_out):
        write_lines(run / "run.json", [{"holdout": {held_out: "a.mp4"}, "base": {"vae": {"digest": "1"}}}])

    for run in runs:
        identify(run, "one")
    assert differences(list(map(History, runs))) == {"optimizer.lr": ["0.0001", "0.0002"]}
    assert unlike_measures(list(map(History, runs))) == []
    identify(runs[1], "another")
    write_lines(runs[1] / "recipe.yaml", [json.loads((runs[1] / "recipe.yaml").read_text()) | {"seed": 1}])
    assert unlike_measures(list(map(History, runs))) == ["seed", "the held-out files"]


def test_a_run_with_sound_is_said_not_to_compare_with_one_without(runs, tmp_path):
    histories = {"sound": History(make_sound_run(tmp_path / "sound")), "picture": History(runs[0])}
    assert "whether sound is trained" in unlike_measures(list(histories.values()))
    curves = {chart.title: [curve.name for curve in chart.curves] for chart in comparison_charts(histories)}
    assert curves["Held-out loss, audio"] == curves["Training loss, audio"] == ["sound"]


def test_built_in_guidance_and_training_helpers_change_what_the_held_out_loss_measures(tmp_path):
    def history(name, **recipe):
        write_lines(make_sound_run(tmp_path / name) / "recipe.yaml", [recipe])
        return History(tmp_path / name)

    earlier = history("earlier", seed=0)
    sampled = history("sampled", seed=0, model={"helpers": {"training": [], "samples": [{"path": "turbo"}]}})
    helped = history("helped", seed=0, model={"helpers": {"training": [{"path": "a"}]}}, objective={"guidance": 3})
    assert unlike_measures([earlier, sampled]) == []
    assert unlike_measures([earlier, helped]) == ["model.helpers.training", "objective.guidance"]
