import os

import psutil
import pytest
import torch

from finetune.data import workers
from finetune.errors import TrainingError
from tests.data.kit import PoolingFamily, fill, look, reasons
from tests.support.media import write_clip


@pytest.fixture
def clips(tmp_path):
    return [write_clip(tmp_path / f"clips/{seed}.mp4", frames=27, seed=seed, caption="x") for seed in range(3)]


def die_on_second_clip(monkeypatch, how):
    """Make the workers' decoder end its process."""
    patch = (
        "import faulthandler; real = t.inspect_media; "
        f"t.inspect_media = lambda place: {how} if place.file.endswith('1.mp4') else real(place); t.serve()"
    )
    monkeypatch.setattr(workers, "_START", workers._START.replace("t.serve()", patch))


def test_a_little_work_starts_no_process(tmp_path, clips, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    assert fill(look(tmp_path)).encoded == 5
    assert workers.worker_count(None, jobs=1000, seconds=1000) >= 1


@pytest.mark.slow
def test_workers_give_the_same_entries(tmp_path, clips):
    here, there = (fill(look(tmp_path, windows="all", workers=n, cache_dir=tmp_path / str(n))) for n in (0, 2))
    assert here.survey.samples == there.survey.samples and len(here.survey.samples) == 9
    assert all(torch.equal(here.read(s).mean, there.read(s).mean) for s in here.survey.samples)


@pytest.mark.slow
def test_a_file_that_crashes_the_decoder_costs_only_itself(tmp_path, clips, monkeypatch):
    die_on_second_clip(monkeypatch, "faulthandler._sigsegv()")
    found = look(tmp_path, workers=1)
    assert len(found.samples) == 2 and reasons(found) == {"1.mp4": "it crashes the decoder"}


@pytest.mark.slow
def test_a_killed_worker_stops_the_work_and_blames_no_file(tmp_path, clips, monkeypatch):
    die_on_second_clip(monkeypatch, "t.os.kill(t.os.getpid(), 9)")
    with pytest.raises(TrainingError, match=r"1\.mp4.*`data\.workers`"):
        look(tmp_path, workers=1)
    assert not look(tmp_path).skipped


@pytest.mark.slow
def test_an_error_in_the_encoder_leaves_no_worker_behind(tmp_path, clips):
    found, family = look(tmp_path, windows="all", workers=0), PoolingFamily()
    found.settings.workers, before = 2, psutil.Process(os.getpid()).children()
    family.encode_pixels = lambda pixels: 1 / 0
    with pytest.raises(ZeroDivisionError) as caught:
        fill(found, family)
    assert caught.traceback and psutil.Process(os.getpid()).children() == before
