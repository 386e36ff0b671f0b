import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from finetune.artifacts.report import write_report
from finetune.artifacts.report.charts import health_charts, learning_charts
from finetune.artifacts.report.gallery import gallery
from finetune.artifacts.report.history import History
from finetune.artifacts.report.links import Links
from finetune.errors import UserError
from tests.support.made_up_run import make_run, make_sound_run, update, write_lines


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"))


@pytest.fixture
def run(whole_run, tmp_path):
    return shutil.copytree(whole_run, tmp_path / "run")


def page(folder):
    return write_report(folder).read_text(encoding="utf-8")


def plotted(folder, title):
    history = History(folder)
    (chart,) = [one for one in learning_charts(history) + health_charts(history) if one.title == title]
    return {curve.name: [point[3] for point in curve.points] for curve in chart.curves}


def test_the_page_depends_only_on_the_folder_s_content(run, tmp_path):
    assert page(run) == page(shutil.copytree(run, tmp_path / "elsewhere" / "run"))


@pytest.mark.slow
def test_the_command_prints_the_page_s_path_and_imports_no_torch(run):
    command = [sys.executable, "-X", "importtime", "-m", "finetune", "report", run]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == str(run / "report.html")
    assert re.search(r"\| +jinja2$", done.stderr, re.MULTILINE)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_the_best_step_is_the_lowest_loss_among_those_saved(run):
    assert History(run).best.step == 200
    (run / "checkpoints" / "step-000150.partial").mkdir(parents=True)
    assert History(run).best.step == 200
    (run / "checkpoints" / "step-000150").mkdir()
    assert History(run).best.step == 150


def test_charts_show_the_recorded_numbers(tmp_path):
    lines = [
        {"step": 1, "loss": 3, "denoiser": "high", "grad_norm_image": 5, "levels": [0.91, 0.12], "losses": [4, 2]},
        {"step": 2, "loss": 7, "denoiser": "low", "grad_norm_video": 6, "levels": [0.99, 0.5], "losses": [8, None]},
        {"step": 3, "loss": None, "denoiser": "low", "loss_scale": 1024, "frames_lost": 0},
    ]
    write_lines(tmp_path / "metrics.jsonl", lines)
    assert plotted(tmp_path, "Training loss") == {"high": ["3"], "low": ["7"]}
    assert plotted(tmp_path, "Gradient norm") == {"clips": ["6"], "stills": ["5"]}
    assert plotted(tmp_path, "Training loss by noise level") == {"steps 1 to 2": ["2", "6"]}
    assert plotted(tmp_path, "Loss scale") == {"loss_scale": ["1.024k"]}
    assert "Frames lost" not in page(tmp_path)


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        ([{"denoiser": "transformer", "expert": "high_noise"}], ["high noise"]),
        ([{"denoiser": "transformer"}, {"denoiser": "transformer_2"}], ["high noise", "low noise"]),  # an older run
        ([{"denoiser": "transformer"}], ["transformer"]),
    ],
)
def test_experts_are_called_high_and_low_noise(tmp_path, lines, names):
    write_lines(tmp_path / "metrics.jsonl", [line | {"step": step, "loss": 1} for step, line in enumerate(lines)])
    assert list(plotted(tmp_path, "Training loss")) == names


def test_roles_are_charted_apart(tmp_path):
    def line(step, role, size):
        numbers = {"loss": size, "grad_norm": 2 * size, "lr": 3 * size, "values": {"gap": 4 * size}}
        numbers["grad_norm_video"] = 7  # a mean since the last log, which is of no one role
        return {"step": step, "role": role, "levels": [0.5], "losses": [size], **numbers}

    write_lines(tmp_path / "metrics.jsonl", [line(1, "critic", 1), line(2, "student", 10), line(3, "critic", 2)])
    assert plotted(tmp_path, "Training loss") == {"critic: transformer": ["1", "2"], "student: transformer": ["10"]}
    assert plotted(tmp_path, "Gradient norm") == {"critic: all": ["2", "4"], "student: all": ["20"]}
    assert plotted(tmp_path, "Learning rate") == {"critic: rate": ["3", "6"], "student: rate": ["30"]}
    assert plotted(tmp_path, "gap") == {"critic: gap": ["4", "8"], "student: gap": ["40"]}
    by_level = plotted(tmp_path, "Training loss by noise level")
    assert by_level == {"critic: steps 1 to 3": ["1.5"], "student: steps 2 to 2": ["10"]}
    assert "student: transformer" in page(tmp_path)


def test_a_file_that_recurs_among_the_suspects_comes_first(run):
    history = History(run)
    assert [(one.step, one.skipped) for one in history.incidents] == [(41, True), (91, False)]
    assert history.suspects.most_common(1) == [("clips/bad.mp4", 2)]


@pytest.mark.parametrize("name", ["metrics.jsonl", "validation.jsonl"])
def test_a_half_written_line_is_passed_over_and_a_damaged_one_is_reported(run, name):
    before = page(run)
    with (run / name).open("ab") as file:
        file.write('{"step": 301, "samples": ["猫'.encode()[:-1])
    assert page(run) == before
    with (run / name).open("ab") as file:
        file.write(b'\n{"step": "soon"}\n[]\n')
    assert f"{name} has unreadable lines, which are left out: 3" in page(run)


@pytest.mark.parametrize(
    "part", ["metrics.jsonl", "validation.jsonl", "summary.json", "status.json", "recipe.yaml", "samples", "snapshots"]
)
def test_any_part_may_be_missing(run, part):
    (run / part).rename(run.parent / part)
    text = page(run)
    assert ("Training loss" in text) == (part != "metrics.jsonl")
    assert ("<video" in text) == (part not in ("validation.jsonl", "samples"))
    assert ("33 \N{MULTIPLICATION SIGN} 480" in text) == (part != "summary.json")


@pytest.mark.parametrize("name", ["summary.json", "recipe.yaml"])
def test_a_damaged_part_is_named(run, name):
    (run / name).write_bytes(b"{\xff: [")
    assert re.search(f'class="notice card">{name}', page(run))


def test_a_run_that_has_not_made_a_step_has_a_page(tmp_path):
    write_lines(tmp_path / "status.json", [{"version": 1, "state": "running", "step": 0}])
    assert "No videos yet" in page(tmp_path)


def test_a_file_name_that_is_not_text_is_shown_escaped(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1, "skipped": True, "samples": ["caf\udce9.mp4"]}])
    assert r"caf\udce9.mp4" in page(tmp_path)


def test_videos_of_the_moving_average_say_so(run):
    for decay in ("null", "0.99"):
        (run / "recipe.yaml").write_text(f"train: {{ema: {decay}}}")
        assert ("moving average (EMA)" in page(run)) == (decay != "null")


def test_rows_follow_their_prompt_and_link_only_inside_the_run(run):
    (run / "a #1.mp4").touch()
    (run.parent / "outside.mp4").touch()
    first = [{"prompt": "cat", "file": "a #1.mp4"}, {"prompt": "cat", "file": "../outside.mp4"}]
    second = [{"prompt": "dog", "file": str(run / "a #1.mp4")}, {"prompt": "cat", "file": "a #1.mp4"}]
    write_lines(run / "validation.jsonl", [{"step": 0, "samples": first}, {"step": 9, "samples": second}])
    history = History(run)
    groups = gallery([(history, Links(history.folder, history.folder.report_file))]).groups
    rows = [(prompt, [cell.url for cell in row.cells]) for prompt, (row,) in groups]
    assert rows == [("cat", ["a%20%231.mp4"] * 2), ("cat", [None, None]), ("dog", [None, None])]


def test_what_is_not_a_run_of_this_release_is_refused_and_left_alone(tmp_path):
    with pytest.raises(UserError, match="not a run"):
        write_report(tmp_path / "missing")
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1}])
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="would be lost"):
        write_report(tmp_path)
    write_lines(tmp_path / "status.json", [{"version": 99}])
    with pytest.raises(UserError, match="newer release"):
        write_report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
    assert not (tmp_path / "missing").exists()


@pytest.mark.parametrize("updates", [4000, pytest.param(100_000, marks=pytest.mark.full)])
def test_a_long_run_gives_a_small_page_that_keeps_its_best_step(run, updates):
    rng = np.random.default_rng(0)
    cycle = [update(step, rng, samples=4) for step in range(1, 1001)]
    for line in cycle[::20]:
        line |= {"skipped": True, "samples": [f"{'long/' * 60}{index}.mp4" for index in range(64)]}
    write_lines(run / "metrics.jsonl", (cycle[step % 1000] | {"step": step} for step in range(1, updates + 1)))
    line = json.loads((run / "validation.jsonl").read_text().splitlines()[0])
    line["samples"] = [line["samples"][0] | {"prompt": f"{index} {'word ' * 200}"} for index in range(20)]
    steps = range(0, 100_001, 250)
    write_lines(run / "validation.jsonl", (line | {"step": step, "loss": 1 + abs(step - 1250)} for step in steps))
    (run / "snapshots" / "step-001250").mkdir()

    text = page(run)
    assert len(text.encode()) < 5_000_000
    columns = re.findall(r'<th scope="col">step ([\d,]+)', text)
    assert (columns[0], columns[1], columns[-1]) == ("0", "1,250", "100,000")
    assert f"Shown: {len(columns)} of 401 steps" in text
    assert text.count("<video") == 20 * len(columns) <= 600
    assert f"the last 100 of {updates // 20:,}" in text


def test_picture_and_sound_are_charted_and_ranked_apart(tmp_path):
    history = History(make_sound_run(tmp_path))
    assert plotted(tmp_path, "Held-out loss, video") == {"held out": ["0.9", "0.4", "0.3"]}
    assert plotted(tmp_path, "Held-out loss, audio") == {"held out": ["0.5", "0.6", "0.8"]}
    heard = [line["step"] for line in history.folder.metrics if any(line["audio_losses"])]
    assert history.roles[None].streams["audio"].x.tolist() == heard != list(range(1, 201))
    assert list(plotted(tmp_path, "Training loss, audio")) == ["audio"] and history.value_names == []
    for scores, hard in ((history.files, "clips/7.mp4"), (history.soundtracks, "clips/4.mp4")):
        assert [one.path for one in scores.hardest(20) if one.ratio > 1.2] == [hard]


@pytest.mark.parametrize(("best", "step"), [("loss", 100), ("loss_video", 200), ("loss_audio", 0)])
def test_either_part_of_the_loss_can_choose_the_best_step(tmp_path, best, step):
    history = History(make_sound_run(tmp_path, best=best))
    assert history.best.step == history.folder.best_step([0, 100, 200]) == step
