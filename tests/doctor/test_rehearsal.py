"""`finetune doctor --recipe`."""

import json
import shutil
import sys

import pytest
import torch

from finetune.doctor import rehearsal
from finetune.doctor.rehearsal import rehearse
from finetune.doctor.report import Failed
from finetune.doctor.trials import Trial
from tests.support.hub import stand_in_hub
from tests.support.media import write_clip
from tests.support.tiny import VARIANTS
from tests.support.variants import Variant


@pytest.fixture
def configs(tiny_model, tmp_path):
    """`configs(variant)` is a pipeline's folder with no weights and no tokenizers."""

    def copy(variant="wan21-t2v", **transformer):
        ignored = shutil.ignore_patterns("*.safetensors", "tokenizer*")
        folder = shutil.copytree(tiny_model(variant), tmp_path / "configs", ignore=ignored)
        config = folder / "transformer" / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | transformer))
        return folder

    return copy


@pytest.fixture
def measure(tmp_path):
    def measure(recipe):
        facts = {}
        text = rehearse(recipe, tmp_path, facts)
        return text, facts["recipe"]

    return measure


@pytest.fixture
def passes(monkeypatch):
    """The arguments of each call of a denoiser."""
    calls, build = [], Trial.__init__

    def watched(trial, *args, **kwargs):
        build(trial, *args, **kwargs)
        for model in trial.models.values():
            model.register_forward_pre_hook(lambda _, __, arguments: calls.append(arguments), with_kwargs=True)

    monkeypatch.setattr(Trial, "__init__", watched)
    return calls


def test_the_largest_bucket_of_the_data_runs_and_nothing_of_the_run_is_touched(
    new_recipe, configs, measure, passes, tmp_path
):
    unused = {"lora.init_from": "nowhere", "validation.prompts": ["a fox"], "logging.trackers": ["wandb"]}
    places = {"output_dir": tmp_path / "run", "data.cache_dir": tmp_path / "cache"}
    text, figures = measure(new_recipe({"model.path": configs(), "train.steps": 7200}, unused, places))
    assert not any(path.exists() for path in places.values())
    assert (figures["bucket"], figures["batch_size"]) == ((9, 32, 64), 2)
    # One step to warm up and three that are timed, of three micro-batches each.
    assert [tuple(call["hidden_states"].shape) for call in passes] == 12 * [(2, 16, 3, 4, 8)]
    # An epoch's seven micro-batches: five wide clips of 24 tokens, three square ones of 8, and two stills of 8.
    assert figures["hours"] == pytest.approx(2 * figures["seconds_per_step"] * (5 * 24 + 3 * 8 + 2 * 8) / 7 / 48)
    assert figures["blocks"] == "tuned; not compiled"
    assert figures["estimated_bytes"] > 0 and f"{figures['hours']:.2f} hours for 7,200 steps" in text


def test_a_recipe_on_the_hub_runs_its_largest_bucket_with_no_weights_and_no_data(
    new_recipe, tiny_model, measure, monkeypatch, tmp_path
):
    shapes = {"data.sources": ["someone/clips"], "data.resolution": 32, "data.frames": 5, "data.batch_size": 3}
    short = {"train.steps": 2, "train.batches_per_step": 1}
    with stand_in_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.publish("someone/tiny", tiny_model("wan22-a14b-i2v"))
        text, figures = measure(new_recipe({"model.path": "someone/tiny"}, short, shapes))
    assert not list(tmp_path.rglob("checkpoints/*"))
    assert hub.downloads and not [file for file in hub.downloads if file.endswith(".safetensors")]
    assert (figures["bucket"][0], figures["batch_size"]) == (5, 3)
    assert figures["hours"] == pytest.approx(2 * figures["seconds_per_step"] / 3600)
    assert "its data is not on this disk" in text


def test_a_run_with_sound_is_measured_with_it_whatever_it_validates(new_recipe, configs, measure, passes):
    keys = {"data.buckets": [{"frames": 22, "height": 32, "width": 64}], "train.batches_per_step": 1}
    validation = {"data.holdout": 1, "validation": {"best": "loss_audio", "rollouts": 1}}
    measure(new_recipe({"model.path": configs("h3"), "data.sources": ["someone/clips"]}, keys, validation))
    assert passes and all(call["audio_hidden_states"].shape[1] for call in passes)


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(new_recipe, configs, measure):
    with pytest.raises(Failed, match=r"does not fit.* GB of .* memory") as failure:
        measure(new_recipe({"model.path": configs(ffn_dim=10**11), "lora.targets": ["to_q"]}))
    assert "`memory.quantize: int8`" in failure.value.remedy


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_a_cpu_that_needs_more_than_was_estimated_raises_before_it_is_killed(monkeypatch):
    monkeypatch.setattr(rehearsal, "host_budget", lambda: 10**9)
    with rehearsal._within_budget(torch.device("cpu")), pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        torch.empty(2 * 10**9, dtype=torch.uint8)
    torch.empty(2 * 10**9, dtype=torch.uint8)


@pytest.mark.full
def test_a_step_that_would_take_a_cpu_too_long_is_not_begun(new_recipe, configs, measure, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(rehearsal, "_LONGEST_CPU_STEP", 0)
    with pytest.raises(Failed, match=r"It fits.*was not run"):
        measure(new_recipe({"model.path": configs()}))


@pytest.mark.full
def test_a_distillation_times_both_roles_and_reads_no_earlier_stage(new_recipe, configs, measure, monkeypatch):
    roles, step = [], Trial.step
    monkeypatch.setattr(Trial, "step", lambda trial: roles.append((report := step(trial)).role) or report)
    keys = {"method": {"name": "self_forcing", "student_every": 3}, "objective.causal.frames": 2}
    keys |= {"model.path": configs(num_layers=1), "lora.init_from": "gone", "train.batches_per_step": 1}
    _, figures = measure(new_recipe(keys))
    assert roles == ["critic", "critic", "student"] * 2 and figures["estimated_bytes"] > 0


def loss_with_extras(prediction, batch):
    assert batch.extras["actions"].shape == (1, 5, 3) and batch.extras["speed"].shape == (1,)
    return (prediction - batch.target).square()


@pytest.mark.full
def test_extras_take_their_shapes_from_the_data(new_recipe, configs, measure, tmp_path):
    write_clip(tmp_path / "data/a.mp4", 5, 32, 32)
    row = {"video": "a.mp4", "prompt": "waves", "actions": 5 * [[1, 2, 3]], "speed": 2}
    (tmp_path / "data/metadata.jsonl").write_text(json.dumps(row))
    extras = {"data.extras": {"actions": "per_frame", "speed": "scalar"}, "data.sources": [tmp_path / "data"]}
    recipe = new_recipe({"model.path": configs(), "objective.loss": f"{__name__}:loss_with_extras"}, extras)
    assert measure(recipe)[1]["bucket"] == (5, 32, 32)
    with pytest.raises(Failed, match=r"shapes of `data\.extras`"):
        measure(recipe.with_overrides({"data.sources": []}))


@pytest.mark.gpu
def test_the_measured_memory_is_near_the_estimate(new_recipe, configs, measure):
    model = configs(num_attention_heads=4, attention_head_dim=64, ffn_dim=2**16, num_layers=4)
    small = {"data.sources": [], "data.buckets": [{"frames": 1, "height": 32, "width": 32}]}
    _, figures = measure(new_recipe({"model.path": model, "train.batches_per_step": 1}, small))
    assert figures["measured_bytes"] > 4 * 2 * 256 * 2**16 * 4  # the wide layers' weights
    assert figures["measured_bytes"] == pytest.approx(figures["estimated_bytes"], rel=0.25)


@pytest.mark.full
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_runs_on_configs_alone(variant, new_recipe, configs, measure, passes):
    tiny = Variant(variant, configs(variant))
    recipe = new_recipe({"model.path": tiny.folder, "data.sources": [], "train.batches_per_step": 1}, tiny.overrides)
    frames, height, width = tiny.size
    _, figures = measure(
        recipe.with_overrides({"data.buckets": [{"frames": frames, "height": height, "width": width}]})
    )
    assert len(passes) >= 4 and figures["estimated_bytes"] > 0
