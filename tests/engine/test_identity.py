"""A run knows its base model, its holdout, its checkpoints and its defaults, wherever they are moved."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from finetune import Recipe, Trainer, UserError
from finetune.artifacts import base_model, checkpoint
from finetune.cli import main
from finetune.config import layers
from finetune.families.wan.family import Wan
from tests.support.hub import stand_in_hub
from tests.support.media import write_still
from tests.support.runs import metrics, weights_of

STORED = Path(__file__).parents[1] / "released/v1"
RECIPE = {
    "output_dir": "run",
    "model": {"path": "model"},
    "lora": {"rank": 2, "targets": ["to_q", "ffn.net.2"]},
    "data": {"sources": ["stills"], "resolution": 32, "frames": 1, "holdout": 2, "cache_dir": "cache", "workers": 0},
    "optimizer": {"lr": 0.01},
    "train": {"steps": 2},
    "checkpoint": {"every": 1},
}
WEIGHTS = "diffusion_pytorch_model.safetensors"


def train(*overrides, recipe="my.yaml"):
    with Trainer(Recipe.load(recipe, overrides)) as trainer:
        trainer.fit()
        return trainer.recipe


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def nudge(file):
    """Change one number."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[max(tensors)].view(-1)[-1] += 0.5
    Path(file).unlink()
    save_file(tensors, file, {"format": "pt"})


def planned(capsys, *overrides):
    capsys.readouterr()
    assert main(["plan", "--recipe", "my.yaml", "--json", "--no-memory", *overrides]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    home = tmp_path_factory.mktemp("project")
    shutil.copytree(STORED / "model", home / "model")  # two experts of one block
    for index in range(6):
        write_still(home / f"stills/{index}.png", seed=index, caption=f"still {index}")
    (home / "my.yaml").write_text(yaml.safe_dump(RECIPE))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        train()
    return home


@pytest.fixture(autouse=True)
def copy(project, tmp_path, monkeypatch):
    """Work in a copy of a project whose run is at step 2."""
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    stored = tmp_path / "run/recipe.yaml"
    stored.write_text(stored.read_text().replace(str(project), str(tmp_path)))
    monkeypatch.chdir(tmp_path)


# The base model


@pytest.mark.parametrize("file", [f"transformer_2/{WEIGHTS}", f"vae/{WEIGHTS}", "text_encoder/model.safetensors"])
def test_other_weights_in_the_same_place_are_refused_everywhere(file, capsys):
    nudge(f"model/{file}")
    before, cause = files_of("run"), f"The {file.split('/')[0]} in `model.path`"
    with pytest.raises(UserError, match=f"{cause}.*weights differ"):
        train("train.steps=3")
    commands = [["sample", "run", "--prompt", "a"], ["export", "run", "--format", "merged"]]
    for command in commands + [["export", "run"]] * file.startswith("transformer"):
        assert main(command) == 2
        assert cause in capsys.readouterr().err
    assert files_of("run") == before


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("transformer/config.json", "eps"),
        ("model_index.json", "boundary_ratio"),
        ("scheduler/scheduler_config.json", "flow_shift"),
    ],
)
def test_another_config_is_refused(file, key):
    config = Path("model", file)
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: 0.5}))
    with pytest.raises(UserError, match=rf"its `{key}` is 0\.5, and was"):
        train("train.steps=3")


def test_a_stored_recipe_that_was_edited_into_another_runs_is_refused(capsys):
    stored = Path("run/recipe.yaml")
    stored.write_text(stored.read_text().replace("alpha: 2.0", "alpha: 20.0"))
    assert main(["train", "--recipe", str(stored)]) == main(["export", "run"]) == 2
    assert capsys.readouterr().err.count("trained with `lora.alpha: 2.0`") == 2


def test_a_moved_and_resharded_model_is_known_by_its_tensors_and_then_not_read_again(capsys, monkeypatch):
    from diffusers import WanTransformer3DModel

    os.rename("model", "moved")
    assert main(["export", "run"]) == 2
    assert f"correct `model.path` in {Path('run/recipe.yaml')}" in capsys.readouterr().err
    WanTransformer3DModel.from_pretrained("moved/transformer").save_pretrained("sharded", max_shard_size="30KB")
    shutil.rmtree("moved/transformer")
    os.rename("sharded", "moved/transformer")

    train("model.path=moved", "train.steps=3")

    monkeypatch.setattr(base_model, "_digest", None)
    assert main(["export", "run"]) == 0
    assert [line["step"] for line in metrics("run")] == [1, 2, 3]


@pytest.mark.parametrize("revision", [[], ["model.revision=main"]], ids=["unset", "branch"])
def test_a_run_stays_at_its_commit_when_the_branch_moves_on(revision, tmp_path, monkeypatch):
    keys = ["output_dir=hub", "model.path=me/wan", *revision]
    with stand_in_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        hub.publish("me/wan", Path("model"), tag="first")
        commit = hub.repositories["me/wan"].commit
        assert train(*keys, "train.steps=1").model.revision == commit
        nudge(f"model/transformer/{WEIGHTS}")
        hub.publish("me/wan", Path("model"), tag="second")
        hub.downloads.clear()

        assert train(*keys).model.revision == commit
        assert main(["cache", "--recipe", "my.yaml", *keys]) == main(["export", "hub", "--format", "merged"]) == 0
        assert not hub.downloads
        with pytest.raises(UserError, match="weights differ"):
            train(*keys, "model.revision=second")


# The folder and its checkpoints


def test_a_moved_runs_own_recipe_resumes_it_where_it_is():
    os.rename("run", "keeper")
    train("train.steps=3", recipe="keeper/recipe.yaml")
    assert [line["step"] for line in metrics("keeper")] == [1, 2, 3]
    assert not Path("run").exists()


def test_a_stored_recipe_may_be_larger_than_a_typed_one():
    stored = yaml.safe_load(Path("run/recipe.yaml").read_text())
    stored["data"]["sources"] = [{"path": "x" * 200, "caption_prefix": "y" * 20_000}] * 60
    Path("run/recipe.yaml").write_text(Recipe.model_validate(stored).to_yaml())
    assert Path("run/recipe.yaml").stat().st_size > layers.MAX_BYTES
    assert main(["export", "run"]) == 0


@pytest.mark.parametrize("other", ["same recipe", "version 1"])
def test_another_runs_checkpoint_is_refused(other, capsys):
    if other == "same recipe":
        train("output_dir=other", "train.steps=3")
    source = (
        Path("other/checkpoints/step-000003") if other == "same recipe" else STORED / "lora/checkpoints/step-000004"
    )
    shutil.copytree(source, f"run/checkpoints/{source.name}")
    before = files_of("run")
    with pytest.raises(UserError, match=f"{source.name} is a checkpoint of another run"):
        train("train.steps=5")
    assert main(["export", "run"]) == main(["sample", "run", "--prompt", "a"]) == 2
    assert capsys.readouterr().err.count("of another run") == 2
    assert files_of("run") == before


def test_a_run_that_lost_its_identity_takes_it_from_its_checkpoints(caplog):
    known = json.loads(Path("run/run.json").read_text())["id"]
    os.remove("run/run.json")
    train("train.steps=3")
    assert json.loads(Path("run/run.json").read_text())["id"] == known
    assert "has lost its run.json" in caplog.text


def test_nothing_in_a_checkpoints_index_is_run(capsys):
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("marker",)

    folder = Path("run/checkpoints/step-000002")
    (folder / ".metadata").write_bytes(pickle.dumps(Marker()))
    manifest = checkpoint.read_manifest(folder)
    manifest["files"][".metadata"] = checkpoint._file_checksum(folder / ".metadata")
    (folder / "checkpoint.json").write_text(json.dumps(manifest | {"checksum": checkpoint._text_checksum(manifest)}))
    for command in (["train", "--recipe", "my.yaml"], ["export", "run"]):
        assert main(command) == 2
        assert "nothing in it was run" in capsys.readouterr().err
    assert not Path("marker").exists()


def test_going_back_sets_the_later_steps_aside():
    train("train.steps=4", "optimizer.lr=0.5", "checkpoint.keep=null")
    later = files_of("run/snapshots/step-000004")
    for step in (2, 3, 4):
        shutil.rmtree(f"run/checkpoints/step-{step:06d}")

    train("optimizer.lr=0.001")

    aside = Path("run/abandoned/after-step-000001")
    assert list(files_of(aside / "snapshots/step-000004").values()) == list(later.values())
    assert [line["lr"] for line in metrics(aside)] == [0.01, 0.01, 0.5, 0.5]
    assert json.loads((aside / "export/export.json").read_text())["step"] == 4
    assert [line["lr"] for line in metrics("run")] == [0.01, 0.001]
    assert [path.name for path in Path("run").glob("recipe.until-*")] == ["recipe.until-step-000001.yaml"]
    assert "lr: 0.01\n" in Path("run/recipe.until-step-000001.yaml").read_text()
    assert main(["export", "run", "--output", "latest"]) == 0
    assert json.loads(Path("latest/export.json").read_text())["step"] == 2


@pytest.mark.parametrize(
    ("state", "every", "kept"), [("failed", 250, True), ("running", 1, True), ("running", 9, False)]
)
def test_logs_past_the_checkpoint_are_kept_unless_a_kill_explains_them(state, every, kept):
    Path("run/status.json").write_text(json.dumps({"version": 1, "state": state, "step": 5}))
    Trainer(Recipe.load("my.yaml", {"checkpoint.every": every}))
    assert Path("run/abandoned/after-step-000002/metrics.jsonl").exists() == kept


def test_fewer_steps_than_were_made_throw_nothing_away(caplog):
    assert train("train.steps=1").train.steps == len(metrics("run")) == 2
    assert "finetune export run --step N" in caplog.text
    assert not Path("run/abandoned").exists()


def test_blank_and_edited_lines_in_the_logs_are_passed_over():
    for name in ("run/metrics.jsonl", "run/validation.jsonl"):
        Path(name).write_text(Path(name).read_text().replace("\n", "\n\nmy note\n", 1))
    train("train.steps=3")
    assert json.loads(Path("run/validation.jsonl").read_text().splitlines()[-1])["step"] == 3


# lora.init_from


@pytest.mark.parametrize("key", [["lora.init_from=first"], []], ids=["kept", "dropped"])
def test_a_resume_does_not_need_the_lora_that_it_started_from(key, capsys):
    os.rename("run/export", "first")
    keys = ["lora.targets=[to_q]", "train.steps=4"]  # the first LoRA brings more layers
    with Trainer(Recipe.load("my.yaml", [*keys, "lora.init_from=first", "output_dir=straight"])) as trainer:
        trainer.fit()
        expected = weights_of(trainer)
    train(*keys, "lora.init_from=first", "output_dir=second", "train.steps=2")
    shutil.rmtree("first")

    assert not [line for line in planned(capsys, *keys, *key, "output_dir=second")["warnings"] if "not start" in line]
    with Trainer(Recipe.load("my.yaml", [*keys, *key, "output_dir=second"])) as trainer:
        trainer.fit()
        torch.testing.assert_close(weights_of(trainer), expected, rtol=0, atol=0)
    assert main(["plan", "--recipe", "my.yaml", "output_dir=third", "lora.init_from=first"]) == 2
    assert "`lora.init_from`: first does not exist" in capsys.readouterr().err


def test_another_lora_to_start_from_is_refused_and_a_copy_is_not():
    train("output_dir=second", "lora.init_from=run/export", "train.steps=1")
    with pytest.raises(UserError, match=r"`lora\.init_from` was"):
        train("output_dir=second", "lora.init_from=run/snapshots/step-000001")
    train("output_dir=second", "lora.init_from=run/snapshots/step-000002")
    assert len(metrics("second")) == 2


# The holdout


def test_the_holdout_stays_when_files_come_and_go(capsys, caplog):
    first, second = (sample["path"] for sample in planned(capsys)["holdout"])
    for index in range(10, 30):
        write_still(f"stills/{index}.png", seed=index, caption="a still")
    os.remove(first)
    assert second not in [sample["path"] for sample in planned(capsys, "output_dir=new")["holdout"]]

    assert [sample["path"] for sample in planned(capsys)["holdout"]] == [second]
    with Trainer("my.yaml") as trainer:
        assert [sample.path for sample in trainer._live.run.cache.survey.holdout] == [second]
    assert f"gone or changed, so the held-out loss no longer compares ({first})" in caplog.text


def test_a_larger_holdout_keeps_the_old_files_and_warns_of_the_new(capsys):
    old = {sample["path"] for sample in planned(capsys)["holdout"]}
    found = planned(capsys, "data.holdout=3")
    [new] = {sample["path"] for sample in found["holdout"]} - old
    assert len(found["holdout"]) == 3
    assert any("perhaps trained on already" in line and new in line for line in found["warnings"])


# Defaults


@pytest.fixture
def bundle(monkeypatch, tmp_path):
    """`bundle(name, keys)` makes a bundled recipe, or corrects it."""
    recipes = {}
    monkeypatch.setattr(layers, "bundled_recipes", lambda: recipes)

    def write(name, keys):
        recipes[name] = tmp_path.resolve() / f"bundled/{name}.yaml"
        recipes[name].parent.mkdir(exist_ok=True)
        recipes[name].write_text(yaml.safe_dump(RECIPE | {"output_dir": "bundled-run"} | keys))

    return write


def test_a_corrected_bundled_recipe_changes_no_run_under_way_but_the_user_can(bundle, caplog):
    bundle("wan", {"objective": {"shift": 12}})
    train("train.steps=1", "optimizer.lr=0.5", recipe="wan")
    train(recipe="bundled-run/recipe.yaml")  # in which every key is set
    corrected = {"objective": {"timesteps": "uniform"}, "lora": {"rank": 8}, "model": {"path": "elsewhere"}}
    bundle("wan", corrected | {"train": {"steps": 2, "tuning": False, "attention_backend": "auto"}})

    kept = train(recipe="wan")
    assert (kept.objective.shift, kept.objective.timesteps, kept.lora.rank) == (12, "logit_normal", 2)
    assert (kept.train.steps, kept.optimizer.lr) == (2, 0.01), "the overrides that were dropped are gone"
    assert not kept.train.tuning, "what changes only the speed follows"
    assert Recipe.load("bundled-run/recipe.yaml").train.attention_backend == "auto"
    assert "This run keeps `objective.shift` at 12.0, though the default is now null" in caplog.text

    chosen = train("objective.timesteps=uniform", "data.buckets=[{frames: 1, height: 32, width: 32}]", recipe="wan")
    assert (chosen.objective.shift, chosen.objective.timesteps, chosen.data.resolution) == (12, "uniform", None)


def test_naming_another_bundled_recipe_is_the_users_own_change(bundle):
    bundle("wan", {"objective": {"shift": 12}})
    bundle("gentle", {"objective": {"timesteps": "uniform"}})
    train("train.steps=1", recipe="wan")
    changed = train(recipe="gentle").objective
    assert (changed.shift, changed.timesteps) == (None, "uniform")


@pytest.mark.parametrize("recipe", ["my.yaml", "run/recipe.yaml"])
def test_a_corrected_family_changes_no_run_under_way(recipe, monkeypatch):
    stored, defaults = Recipe.load("run/recipe.yaml"), Wan.defaults
    monkeypatch.setattr(Wan, "defaults", lambda self: defaults(self) | {"data": {"fps": 24}, "objective": {"shift": 2}})
    assert train(recipe=recipe) == stored
    assert train("output_dir=new", "train.steps=1").objective.shift == 2
