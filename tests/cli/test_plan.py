import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from finetune.cli import main
from tests.data.kit import PoolingFamily, cut_short, fill, look
from tests.support.hub import stand_in_hub
from tests.support.media import write_clip, write_still

BUCKETS = [{"frames": 9, "height": 32, "width": 48, "batch_size": 2}]


@pytest.fixture
def plan(tmp_path, tiny_model, capsys, monkeypatch):
    """Runs the command on `clips`, with a model whose weights are gone."""
    monkeypatch.chdir(tmp_path)
    write_clip("clips/a.mp4", frames=60, height=64, width=96, fps=30, caption="waves")
    write_clip("clips/клип.mp4", height=32, width=48, seed=1, caption="more waves")
    write_still("clips/c.png", height=32, width=48, caption="a still")

    def run(*arguments, variant="wan21-t2v", status=0, memory=False):
        if not Path(variant).exists():
            shutil.copytree(tiny_model(variant), variant, ignore=shutil.ignore_patterns("*.safetensors"))
        recipe = {"output_dir": "run", "model": {"path": variant}, "data": {"sources": ["clips"], "buckets": BUCKETS}}
        Path("r.yaml").write_text(json.dumps(recipe))
        capsys.readouterr()
        assert main(["plan", "--recipe", "r.yaml", *arguments, *([] if memory else ["--no-memory"])]) == status
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return run


def strip(pixels):
    """The bytes of a picture that shows an encoder's input, frame beside frame."""
    return ((torch.cat(list(pixels.permute(1, 2, 3, 0)), 1) + 1) * 127.5).round().byte().numpy().tobytes()


def test_json_describes_the_sources_and_previews_are_the_vaes_input(tmp_path, plan):
    Path("clips/empty.mp4").touch()
    found = plan("--json", "--preview", "clips/previews")
    assert found["skipped"] == [{"path": str(Path("clips/empty.mp4")), "reason": "it is empty"}]
    assert [
        [s[key] for key in ("caption", "width", "height", "frames", "fps", "bucket")] for s in found["samples"]
    ] == [
        ["waves", 96, 64, 60, 30, [9, 32, 48]],
        ["a still", 48, 32, 1, None, [1, 32, 48]],
        ["more waves", 48, 32, 9, 16, [9, 32, 48]],
    ]
    family = PoolingFamily()
    fill(look(tmp_path, buckets=BUCKETS), family)
    for sample in found["samples"]:
        with Image.open(sample["preview"]) as preview:
            assert Path(sample["preview"]).is_absolute() and preview.format == "PNG"
            assert preview.tobytes() in map(strip, family.pixels)
    again = plan("--json")
    assert again["skipped"] == found["skipped"] and [sample["preview"] for sample in again["samples"]] == [None] * 3
    assert [path.name for path in Path("run").iterdir()] == ["cache"]


def test_the_tables_tell_what_a_run_would_do(plan):
    write_clip("more/long.mp4", height=16, width=16, fps=8, caption="waves " * 600)
    write_clip("more/mute.mp4")
    text = plan("data.sources=[clips, {path: more, repeats: 3}]", "train.batches_per_step=2", "train.steps=10")
    rows = [line.split() for line in text.splitlines()]
    assert ["9", "32", "48", "18", "2", "5", "3"] in rows and ["1", "32", "48", "6", "2", "1", "1"] in rows
    assert ["clips", "3", "3", "50%"] in rows and ["more", "1", "3", "50%"] in rows
    assert "1.7 s of 3.7 s used" in text and "6 samples in 2 steps of 2 micro-batches; 10 steps are 5.0 epochs" in text
    assert "mute.mp4: it has no caption" in text and "auto" not in text and "Updates" not in text
    for warning in ("upscaled", "cropped", "frames repeat", "tokenizer cuts"):
        assert any(warning in line and "long.mp4" in line for line in text.splitlines()), warning
    assert [len(sample["notes"]) for sample in plan("--json", "data.sources=[clips, more]")["samples"]] == [0, 0, 0, 3]


def test_it_says_what_depends_on_the_machine_and_how_experts_share_the_updates(plan, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=1000))
    text = plan("model.high_noise_share=0.25", variant="wan22-a14b-t2v")
    assert "`train.batches_per_step` is auto" in text and "high_noise 25%, low_noise 75%" in text
    assert "but 1.0 kB is free" in text


def test_it_shows_where_each_experts_levels_fall(plan):
    keys = ("objective.timesteps=uniform", "objective.shift=5")
    high, low = plan("--json", *keys, variant="wan22-a14b-t2v")["noise_levels"]
    assert (high["denoiser"], high["range"], high["below_0.5"]) == ("high_noise", [0.875, 1], 0)
    # Before the shift, 0.5 is 1/6 and the boundary is 7/12.
    assert (low["below_0.5"], low["median"]) == pytest.approx((2 / 7, 35 / 52), abs=0.005)
    rows = [line.split() for line in plan(*keys, variant="wan22-a14b-t2v").splitlines()]
    assert ["low_noise", "0", "to", "0.875", "0.24", "0.67", "0.85", "29%", "0%"] in rows
    assert "drawn by mine:levels" in plan("objective.noise_levels=mine:levels")


def test_it_warns_of_sizes_that_the_makers_do_not_support(plan):
    assert "makers do not support; they give 80x96, and up to 17 frames" in plan(variant="cogvideox-2b")
    found = plan("--json", "data.resolution=native", "data.frames=9", variant="cogvideox-2b")
    assert {tuple(sample["bucket"][1:]) for sample in found["samples"]} == {(96, 80)}
    assert not any("makers" in warning for warning in found["warnings"])
    plan("data.resolution=native", status=2)


def test_it_states_the_download_beside_the_free_disk(plan, tiny_model, tmp_path, monkeypatch):
    assert plan("--json")["download"] is None
    weights = sum(file.stat().st_size for file in tiny_model().rglob("*.safetensors"))
    with stand_in_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.publish("lab/video", tiny_model())
        assert plan("--json", "model.path=lab/video")["download"]["needed"] == weights
        monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=1000))
        text = plan("model.path=lab/video")
    assert "models--lab--video; 1.0 kB free" in text and "Training would not start. `model.path`" in text


@pytest.mark.parametrize("inputs", [{}, {"control": "aligned", "reference": "free"}], ids=["plain", "inputs"])
def test_the_estimate_of_the_cache_is_near_its_size(tmp_path, tiny_model, inputs):
    from finetune.config.model import ModelSettings
    from finetune.data.cache import estimate_size
    from finetune.families import load_family

    write_clip(tmp_path / "clips/a.mp4", caption="waves")
    for name in inputs:
        write_clip(tmp_path / f"clips/a.{name}.mp4", frames=9 if name == "control" else 5, seed=1)
    buckets = [{"frames": 9, "height": 96, "width": 96}]
    family = load_family(ModelSettings(path=tiny_model()))
    found = look(tmp_path, geometry=family.geometry, buckets=buckets, inputs=inputs)
    fill(found, family)
    space = estimate_size(found, family)
    assert space.needed == pytest.approx(space.taken, rel=0.15)


def test_too_many_skips_are_shown_and_only_nothing_to_train_is_an_error(plan):
    cut_short(write_clip("clips/rotten.mp4", caption="x"), keep=5)
    assert not plan("--json")["skipped"]
    assert "rotten.mp4" in plan("--preview", "previews")
    text = plan()
    assert "rotten.mp4: it" in text and "Training would not start. 1 of 4 files" in text
    for sidecar in Path("clips").glob("*.txt"):
        sidecar.unlink()
    assert len(plan("--json", status=2)["skipped"]) == 4


def test_masks_and_held_out_samples_are_shown(plan):
    mask = np.zeros((32, 48), np.uint8)
    mask[:, :24] = 255
    Image.fromarray(mask).save("clips/c.mask.png")
    sample = plan("--json", "--preview", "previews")["samples"][1]
    whole, masked = (np.asarray(Image.open(sample[key]), float) for key in ("preview", "mask_preview"))
    assert (masked[:, :24] == whole[:, :24]).all() and masked[:, 24:] == pytest.approx(whole[:, 24:] / 5, abs=0.5)
    found = plan("--json", "data.holdout=1")
    assert (len(found["samples"]), len(found["holdout"])) == (2, 1)


def test_inputs_are_described_and_their_previews_are_the_vaes_input(tmp_path, plan):
    write_clip("clips/a.control.mp4", frames=30, height=32, width=48, fps=15, seed=2)
    write_still("clips/c.control.png", height=32, width=48, seed=3)
    write_clip("clips/a.reference.mp4", frames=5, height=48, width=48, seed=4)
    write_still("clips/c.reference.png", height=32, width=48, seed=5)
    inputs = {"control": "aligned", "reference": "free"}
    found = plan("--json", "--preview", "clips", f"data.inputs={json.dumps(inputs)}")
    control, reference = found["samples"][0]["inputs"].values()
    assert [control[key] for key in ("kind", "frames", "fps", "size")] == ["aligned", 30, 15, [9, 32, 48]]
    assert (reference["file"], reference["size"]) == (str(tmp_path / "clips/a.reference.mp4"), [5, 32, 48])
    assert [len(sample["notes"]) for sample in found["samples"]] == [1, 0]
    family = PoolingFamily()
    fill(look(tmp_path, buckets=BUCKETS, inputs=inputs), family)
    previews = [one["preview"] for sample in found["samples"] for one in (sample, *sample["inputs"].values())]
    assert sorted(np.asarray(Image.open(path)).tobytes() for path in previews) == sorted(map(strip, family.pixels))
    text = plan(f"data.inputs={json.dumps(inputs)}")
    assert "control (aligned), reference (free, 1 to 5 frames, by bucket)" in text and "Skipped (1)" in text
    assert "клип.mp4: it has no `control`" in text and "`reference` has another shape" in text


def test_memory_is_estimated_for_gpus(plan):
    Path("clips/c.png").unlink()
    alone = plan("--json", "lora.rank=4", memory=True)["memory"]
    (bucket,) = alone["buckets"]
    assert (alone["layout"], alone["precision"]) == ("one process", "bf16")
    assert (bucket["bucket"], bucket["batch_size"], bucket["checkpointing"]) == ([9, 32, 48], 2, None)
    none, attention, full = (bucket["modes"][mode] for mode in ("none", "attention", "full"))
    assert none["device"] > attention["device"] > full["device"] == full["weights"] + full["state"] + full["step"]


@pytest.mark.full
def test_memory_is_estimated_for_a_sharded_launch(plan):
    Path("clips/c.png").unlink()
    none = plan("--json", "lora.rank=4", memory=True)["memory"]["buckets"][0]["modes"]["none"]
    text = plan("--processes", "4", "lora.rank=4", f"memory.device_gb={none['device'] * 0.8 / 1e9}", memory=True)
    assert "FSDP2 on 4 processes (shards 4), bf16, as `auto` is on a recent GPU" in text
    row = next(line for line in text.splitlines() if "MB" in line and line.split()[:3] == ["9", "32", "48"]).split()
    assert [cell.startswith("*") for cell in row[4:10:2]] == [False, True, False]


@pytest.mark.full
def test_the_plan_of_a_deterministic_run_shows_its_fixed_mode(plan):
    buckets = plan("--json", "train.deterministic=true", memory=True)["memory"]["buckets"]
    assert {bucket["checkpointing"] for bucket in buckets} == {"full"}


@pytest.mark.full
def test_the_other_stages_are_estimated_on_request(plan, monkeypatch):
    monkeypatch.setattr("finetune.families.wan.family.Wan.pipeline", lambda *args, **kwargs: 1 / 0)
    text = plan("--stages", "lora.rank=4", "data.buckets=[{frames: 1, height: 32, width: 48}]", memory=True)
    assert re.search(r"^caching clips +\d+ MB +\d+ MB\ncaching captions +\d+ MB +\d+ MB\nsample videos +\?", text, re.M)
    assert "No estimate for sample videos: the model does not run without weights" in text


def test_a_plan_says_why_it_has_no_estimate(plan, monkeypatch):
    assert "No memory estimate: 3 processes cannot be" in plan("--processes", "3", "parallel.context=2", memory=True)
    monkeypatch.setattr("finetune.families.wan.family.Wan.pack", lambda self, batch, dtype: batch.noisy.numpy())
    found = plan("--json", memory=True)
    assert len(found["samples"]) == 3 and "does not run without weights" in found["memory"]["unavailable"]
    plan("--processes", "0", status=2)
