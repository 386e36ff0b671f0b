"""The cache cannot go stale."""

import os
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune import UserError
from finetune.config.model import ModelSettings
from finetune.data import build_cache, cache, file_index, inventory, survey
from finetune.errors import TrainingError
from finetune.parallel.communicator import GlooCommunicator
from tests.data.kit import CPU, GEOMETRY, PoolingFamily, counting, cut_short, fill, look, reasons, recipe_for
from tests.support.media import write_clip, write_frames, write_still
from tests.support.ranks import run_ranks


@pytest.fixture
def clips(tmp_path):
    return [write_clip(tmp_path / f"clips/{seed}.mp4", seed=seed, caption=f"clip {seed % 2}") for seed in range(3)]


def check_invalidation(tmp_path, clips, make_family, vae, text_encoder):
    """After each change, how many media entries and how many text entries are new?"""

    def redone(task="t2v", **data):
        def count():
            return np.array([len(list(tmp_path.glob(f"run/cache/{kind}/*/*"))) for kind in ("media", "text")])

        before, family = count(), make_family(task)
        encoded = fill(look(tmp_path, geometry=family.geometry, **data), family).encoded
        assert encoded == (count() - before).sum()
        return tuple(count() - before)

    def retrain(path):
        save_file({name: tensor + 0.01 for name, tensor in load_file(path).items()}, path, {"format": "pt"})

    assert redone() == (3, 3)  # two captions, and the empty one
    assert redone() == (0, 0)
    for suffix in (".mp4", ".txt"):
        clips[2].with_suffix(suffix).rename(clips[2].with_name(f"renamed{suffix}"))
    assert redone() == (0, 0)
    clips[0].with_suffix(".txt").write_text("another caption")
    assert redone() == (0, 1)
    write_clip(clips[1], seed=9, height=32, width=64)
    assert redone() == (1, 0)
    square, wide = {"frames": 9, "height": 32, "width": 32}, {"frames": 5, "height": 32, "width": 64}
    assert redone(buckets=[square | {"batch_size": 2}, wide]) == (1, 0)
    assert redone(fps=8) == (3, 0)
    retrain(vae)
    assert redone() == (3, 0)
    retrain(text_encoder)
    assert redone() == (0, 4)
    assert redone(task="i2v") == (3, 0)


def test_each_change_redoes_exactly_the_affected_entries(tmp_path, clips):
    vae, text = tmp_path / "vae.safetensors", tmp_path / "text.safetensors"
    for path in (vae, text):
        save_file({"weight": torch.zeros(3)}, path)
    check_invalidation(tmp_path, clips, lambda task: PoolingFamily([vae], [text], task), vae, text)


@pytest.mark.full
def test_the_same_holds_for_a_real_pipeline(tmp_path, clips, tiny_model):
    from finetune.families import load_family

    model = shutil.copytree(tiny_model("wan22-ti2v"), tmp_path / "model")
    weights = (next((model / part).glob("*.safetensors")) for part in ("vae", "text_encoder"))
    check_invalidation(tmp_path, clips, lambda task: load_family(ModelSettings(path=model, task=task)), *weights)


def test_new_bytes_under_the_old_size_and_time_are_noticed(tmp_path):
    path = write_frames(tmp_path / "clips/a.y4m", counting(9), codec="rawvideo")
    fill(look(tmp_path, default_caption=""))
    status = path.stat()
    write_frames(path, counting(9)[::-1], codec="rawvideo")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert fill(look(tmp_path, default_caption="")).encoded == (1 if os.name == "posix" else 0)


def test_every_latent_stays_with_its_caption_and_the_vae_gets_minus_one_to_one(tmp_path):
    colours = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}
    for frames, (name, colour) in zip((9, 2, 20, 9), colours.items(), strict=True):
        write_frames(tmp_path / f"clips/{name}.mp4", np.full((frames, 32, 32, 3), colour, np.uint8))
    (tmp_path / "clips/metadata.csv").write_text("video,text\n" + "".join(f"{n}.mp4,{n}\n" for n in ["gone", *colours]))
    family = PoolingFamily()
    filled = fill(look(tmp_path), family, prompts=["a prompt"])
    assert len(filled.survey.samples) == 4 and sorted(family.captions) == sorted(["", "a prompt", *colours])
    assert all(pixels.dtype == torch.float32 and pixels.shape[0] == 3 for pixels in family.pixels)
    for sample in filled.survey.samples:
        media, name = filled.read(sample), bytes(filled.text(sample.captions[0])["text"].tolist()).decode()
        assert media.conditions == {} and name == Path(sample.path).stem
        assert media.mean.mean((1, 2, 3)).tolist() == pytest.approx(np.array(colours[name]) / 127.5 - 1, abs=0.03)


def test_a_full_cache_loads_no_encoder_and_reads_neither_weights_nor_entries(tmp_path, clips, monkeypatch):
    fill(look(tmp_path), PoolingFamily(vae=[clips[0]]))
    monkeypatch.setattr(cache, "digest_of", None)
    monkeypatch.setattr(inventory, "read_entry", None)
    family = PoolingFamily(vae=[clips[0]])
    assert fill(look(tmp_path), family).encoded == 0 and family.loaded == []


def test_encoders_are_freed_in_turn_and_leave_the_global_generator_alone(tmp_path, clips):
    family, alive = PoolingFamily(), []

    def loader(encode):
        def load(device):
            assert not any(reference() for reference in alive)
            model = torch.nn.Linear(2, 2)
            model.cycle = [model]
            alive.append(weakref.ref(model))
            return lambda value: model and encode(value)

        return load

    family.media_encoder, family.text_encoder = loader(family.encode_pixels), loader(family.encode_caption)
    state = torch.get_rng_state()
    rows = [{"video": clip, "control": clip, "text": "x"} for clip in clips]
    fill(look(tmp_path, dataset=rows, inputs={"control": "aligned"}), family)
    assert [reference() for reference in alive] == [None, None] and torch.equal(state, torch.get_rng_state())


def test_an_interrupted_build_continues(tmp_path, clips):
    family = PoolingFamily()

    def interrupt_third(pixels):
        if len(family.pixels) == 2:
            raise KeyboardInterrupt
        return PoolingFamily.encode_pixels(family, pixels)

    family.encode_pixels = interrupt_third
    with pytest.raises(KeyboardInterrupt):
        fill(look(tmp_path), family)
    assert fill(look(tmp_path)).encoded == 1 + 3


def test_a_full_disk_is_named_and_leaves_no_half_entry(tmp_path, clips, monkeypatch):
    def write_half(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    found = look(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(UserError, match=r"No space left.*`data\.cache_dir`"):
        fill(found)
    assert not list(tmp_path.glob("run/cache/media/*/*"))


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped", "emptied", "deleted"])
@pytest.mark.parametrize("mid_run", [False, True])
def test_a_damaged_entry_is_redone(tmp_path, clips, damage, mid_run):
    filled = fill(look(tmp_path))
    sample, other = filled.survey.samples[:2]
    entry, mean = filled.media_entry(sample), filled.read(sample).mean
    data = entry.read_bytes()
    entry.unlink()
    if damage != "deleted":
        flipped, swapped = data[:-1] + bytes([data[-1] ^ 1]), filled.media_entry(other).read_bytes()
        entry.write_bytes({"cut": data[:-5], "flipped": flipped, "swapped": swapped, "emptied": b""}[damage])
    if mid_run:
        with pytest.raises(TrainingError, match=r"0\.mp4 is missing or damaged.*same command"):
            filled.read(sample)
    again = fill(look(tmp_path))
    assert again.encoded == 1 and torch.equal(again.read(sample).mean, mean)


def test_runs_share_a_folder_and_a_moved_folder_stays_valid(tmp_path, clips):
    fill(look(tmp_path / "one", [tmp_path / "clips"], cache_dir=tmp_path / "shared"))
    assert not (tmp_path / "one").exists()
    moved = shutil.copytree(tmp_path / "shared", tmp_path / "moved")
    for folder in (tmp_path / "shared", moved):
        assert fill(look(tmp_path / "two", [tmp_path / "clips"], cache_dir=folder, holdout=1)).encoded == 0


def test_the_file_index_merges_its_pages_and_loses_nothing(tmp_path):
    for number in range(100):
        with file_index.FileIndex(tmp_path, "x") as index:
            index.put(str(number % 90), number, "stamp")
    index = file_index.FileIndex(tmp_path, "x")
    assert [index.get(str(number), "stamp") for number in range(90)] == [*range(90, 100), *range(10, 90)]
    assert index.get("0", "other") is None and len(list(tmp_path.rglob("*.json"))) <= 66


def add_rotten_clip(folder):
    cut_short(write_clip(folder / "rotten.mp4", frames=40, seed=8, caption="rotten"), keep=20)


def test_a_file_that_fails_in_decoding_costs_only_itself_now_and_later(tmp_path, clips):
    add_rotten_clip(tmp_path / "clips")
    first = look(tmp_path, windows="all", holdout=1)
    assert not first.skipped
    settled = fill(first).survey
    assert list(reasons(settled)) == ["rotten.mp4"] and len(settled.samples) == 2
    later = look(tmp_path, windows="all", holdout=1)
    assert (later.skipped, later.holdout, later.fingerprint) == (settled.skipped, settled.holdout, settled.fingerprint)
    # A run that shares the cache and needs only the sound part is not changed by the other's failure.
    assert not fill(look(tmp_path)).survey.skipped
    with pytest.raises(UserError, match="1 of 4 files were skipped"):
        fill(look(tmp_path, windows="all", max_skipped=0.2, cache_dir=tmp_path / "other"))


def test_a_file_that_changes_during_the_build_is_not_cached_under_its_old_content(tmp_path, clips):
    found = look(tmp_path)
    write_clip(clips[1], frames=13, seed=5)
    with pytest.raises(UserError, match=r"1\.mp4: it changed while"):
        fill(found)


INPUTS = {"control": "aligned", "reference": "free"}


def latents(filled):
    read = map(filled.read, filled.survey.samples)
    return torch.stack([torch.cat([one.mean, *(mean for mean, _ in one.inputs.values())], 1) for one in read])


def build_on_ranks(home):
    torch.distributed.init_process_group("gloo")
    recipe = recipe_for(home, [home / "clips"], windows="all", max_skipped=0.5, inputs=INPUTS)
    family, comm = PoolingFamily(), GlooCommunicator(torch.distributed.group.WORLD)
    filled = build_cache(survey(recipe, GEOMETRY, comm=comm), family, recipe.cache_dir, device=CPU, comm=comm)
    assert family.loaded.count("media") == 1
    return filled.survey.fingerprint, filled.survey.skipped, latents(filled), len(family.pixels), family.captions


@pytest.mark.slow
def test_ranks_share_the_work_and_agree_with_one_process(tmp_path, clips):
    add_rotten_clip(tmp_path / "clips")
    for seed, stem in enumerate(["0", "1", "2", "rotten"], start=20):
        write_clip(tmp_path / f"clips/{stem}.control.mp4", frames=40 if stem == "rotten" else 9, seed=seed)
        write_still(tmp_path / f"clips/{stem}.reference.png", seed=seed % 2)
    results = run_ranks(build_on_ranks, 2, tmp_path)
    family = PoolingFamily()
    alone = fill(look(tmp_path, windows="all", inputs=INPUTS, cache_dir=tmp_path / "alone"), family)
    assert list(reasons(alone.survey)) == ["rotten.mp4"]
    for fingerprint, skipped, means, encoded, _ in results:
        assert (fingerprint, skipped) == (alone.survey.fingerprint, alone.survey.skipped) and encoded
        assert torch.equal(means, latents(alone))
    assert results[0][3] + results[1][3] == len(family.pixels)
    assert sorted(results[0][4] + results[1][4]) == sorted(family.captions)
