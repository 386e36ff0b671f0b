"""The notebooks run in real kernels, with fewer steps."""

import json
import re
import sys
from pathlib import Path

import pytest

from finetune.demo.lesson import MINIATURE
from tests.support.ranks import free_port
from tests.support.runs import metrics, status
from tests.support.saved import load_denoiser

nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")

ROOT = Path(__file__).parents[1]

# In the kernel of the first notebook. Jupyter's stop button sends this signal.
INTERRUPT = """
import signal

def loss(prediction, batch):
    if trainer.completed_steps == 1 and presses:
        signal.raise_signal(presses.pop())
    return (prediction - batch.target).square()

presses = [signal.SIGINT]
again = recipe.with_overrides({"output_dir": "again", "data.cache_dir": recipe.cache_dir})
again.validation.prompts = [{"prompt": "<script>", "steps": 1}]
trainer = Trainer(again, dataset=dataset, loss=loss)
assert (trainer.fit(), trainer.completed_steps) == (False, 2)
assert (trainer.fit(), trainer.completed_steps) == (True, STEPS)
trainer.close()
"""


def execute(name, folder, monkeypatch, parameters, *more):
    """The outputs of each code cell, with `parameters` replaced and `more` cells at the end."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    monkeypatch.setenv("TMPDIR", str(folder))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    notebook.cells += map(nbformat.v4.new_code_cell, more)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_stored_without_outputs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert cells and not any(cell.outputs or cell.execution_count for cell in cells)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.ci
def test_the_first_finetune(tmp_path, monkeypatch):
    cells = execute("first-finetune", tmp_path, monkeypatch, {"OUTPUT": "out", "STEPS": 4, "CLIPS": 6}, INTERRUPT)
    run = tmp_path / "out/run"
    assert status(run)["state"] == "done" and [line["step"] for line in metrics(run)] == [1, 2, 3, 4]
    # Paused by a new Trainer in one case, and by an interrupt in the other.
    assert [line["loss"] for line in metrics(tmp_path / "again")] == [line["loss"] for line in metrics(run)]

    *_, resumed, exported, interrupted = cells
    charts, videos = shown(resumed, "text/html")
    assert charts.count("<svg") == 2 and "Held-out loss" in charts
    assert videos.count('<video src="data:video/mp4') == 2 and "Step 4: a red ring moving left" in videos
    assert len(set(shown(exported, "image/png"))) == 2
    assert "Step 4: &lt;script&gt;" in shown(interrupted, "text/html")[-1]


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.ci
@pytest.mark.skipif(sys.platform == "win32", reason="notebook_launcher forks")
def test_your_own_loop_and_the_launcher(tmp_path, monkeypatch):
    *_, own, _ = execute("your-own-loop", tmp_path, monkeypatch, {"STEPS": 4, "PORT": str(free_port())})
    text = "".join(output.get("text", "") for output in own)
    steps = [list(map(float, row)) for row in re.findall(r"\[(\d), (\d)\] cut to (\d), norm (\S+) then (\S+)", text)]
    assert len(steps) == 4 and any(first != second for first, second, *_ in steps)
    for first, second, kept, before, after in steps:
        assert kept == min(first, second) and after == min(before, 0.1)
    saved, base = (load_denoiser(folder).state_dict() for folder in (tmp_path / "outputs/my-loop", MINIATURE))
    # AdamW moves a weight by about the learning rate in a step.
    assert 1e-4 < max((saved[name] - base[name]).abs().max() for name in base) < 1e-3

    (run,) = tmp_path.glob("*/run")
    assert json.loads((run / "summary.json").read_text())["layout"].startswith("DDP on 2 processes")
    assert status(run)["state"] == "done"
    assert [(line["step"], len(line["losses"])) for line in metrics(run)] == [(step, 2) for step in (1, 2, 3, 4)]
