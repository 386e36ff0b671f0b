import errno
import json
import os
import shutil

import pytest

from finetune import Trainer, UserError
from finetune.cli import main
from finetune.engine.resolve import resolve
from finetune.families.downloads import pending_download
from finetune.weights.lora.locate import locate
from finetune.weights.source import ModelSource
from tests.support.hub import stand_in_hub
from tests.support.runs import small_recipe

ENCODERS = ["text_encoder", "vae"]
EVERYTHING = [*ENCODERS, "transformer", "transformer_2"]


@pytest.fixture
def model(tiny_model):
    return tiny_model("wan22-a14b-t2v")


@pytest.fixture
def hub(model, monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        hub.publish("lab/video", model)
        yield hub


@pytest.fixture
def recipe(hub, mixed_clips, tmp_path):
    return small_recipe("lab/video", mixed_clips, tmp_path / "run", {"train.steps": 1})


def size(model, names):
    return sum(file.stat().st_size for name in names for file in (model / name).glob("*.safetensors"))


def fetched(hub):
    return sorted({file.split("/")[0] for file in hub.downloads if file.endswith(".safetensors")})


def set_free_disk(monkeypatch, free):
    """Of the Hub's cache alone."""
    real = shutil.disk_usage
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: real(path)._replace(free=free) if "hub-cache" in str(path) else real(path)
    )


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ({"model.experts": "low"}, [*ENCODERS, "transformer_2"]),
        pytest.param({"model.experts": "low", "lora": None}, EVERYTHING, marks=pytest.mark.full),
        pytest.param({"model.experts": "high", "validation.prompts": ["a fox"]}, EVERYTHING, marks=pytest.mark.full),
        pytest.param({}, EVERYTHING, marks=pytest.mark.full),
    ],
    ids=["one expert", "a full finetune", "sample videos", "both experts"],
)
def test_the_stated_download_is_what_training_fetches(hub, recipe, model, overrides, names):
    recipe = recipe.with_overrides(overrides)
    assert pending_download(*resolve(recipe)).needed == size(model, names)
    assert not fetched(hub)
    Trainer(recipe).fit()
    assert fetched(hub) == sorted(names)
    assert pending_download(*resolve(recipe)).needed == 0


def test_single_files_and_what_any_commit_has_cached_do_not_count(hub, recipe, model):
    recipe = recipe.with_overrides({"model.files.vae": next((model / "vae").glob("*.safetensors"))})
    assert pending_download(*resolve(recipe), training=False).needed == size(model, ["text_encoder"])
    ModelSource("lab/video").weights("transformer")
    hub.repositories["lab/video"].files["README.md"] = b"A new commit, with the same weights."
    assert pending_download(*resolve(recipe)).needed == size(model, ["text_encoder", "transformer_2"])
    assert pending_download(*resolve(recipe.with_overrides({"model.path": model}))) is None


def test_weights_that_the_repository_lacks_are_missed_before_any_download(hub, recipe):
    del hub.repositories["lab/video"].files["transformer_2/diffusion_pytorch_model.safetensors"]
    with pytest.raises(UserError, match=r"lacks transformer_2/.*Only safetensors"):
        pending_download(*resolve(recipe))


@pytest.mark.parametrize("spare", [0, -1])
def test_plan_states_the_download_and_warns_if_it_will_not_fit(hub, recipe, model, monkeypatch, capsys, spare):
    needed, file = size(model, EVERYTHING), recipe.output_dir.with_name("recipe.yaml")
    file.write_text(recipe.model_dump_json(exclude_unset=True))
    set_free_disk(monkeypatch, needed + spare)
    assert main(["plan", "--recipe", str(file), "--no-memory", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["download"]["needed"], found["download"]["free"]) == (needed, needed + spare)
    assert any("HF_HUB_CACHE" in warning for warning in found["warnings"]) == (spare < 0)
    assert main(["plan", "--recipe", str(file), "--no-memory"]) == 0
    assert f"{needed / 1e6:.1f} MB to {found['download']['folder']}" in capsys.readouterr().out
    assert not fetched(hub)


def test_nothing_begins_a_download_that_cannot_fit(hub, recipe, model, monkeypatch, capsys):
    file = recipe.output_dir.with_name("recipe.yaml")
    file.write_text(recipe.model_dump_json(exclude_unset=True))
    for command, names in ("train", EVERYTHING), ("cache", ENCODERS):
        set_free_disk(monkeypatch, size(model, names) - 1)
        assert main([command, "--recipe", str(file)]) != 0
        assert "still to be downloaded" in capsys.readouterr().err
    assert not fetched(hub)
    set_free_disk(monkeypatch, size(model, ENCODERS))
    assert main(["cache", "--recipe", str(file)]) == 0


def cut_the_line(hub, monkeypatch):
    hub.shutdown()
    hub.server_close()


def failing_writes(error):
    def fail(*args, **kwargs):
        raise error

    return lambda hub, monkeypatch: monkeypatch.setattr("huggingface_hub.file_download.http_get", fail)


TROUBLES = {
    "gated": (lambda hub, _: setattr(hub.repositories["lab/video"], "gated", True), "is gated. Accept its licence at"),
    "absent": (lambda hub, _: hub.repositories.clear(), "Check the spelling; a private model"),
    "token": (lambda hub, _: setattr(hub, "failure", 403), "refused your token"),
    "down": (lambda hub, _: setattr(hub, "failure", 503), "answered 503.*Try again later"),
    "unreachable": (cut_the_line, "no working connection"),
    "offline": (lambda _, patch: patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True), "HF_HUB_OFFLINE"),
    "full": (failing_writes(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))), "hub-cache filled up.*HF_HUB_CACHE"),
    "full, in Xet": (failing_writes(RuntimeError("I/O error: No space left on device (os error 28)")), "filled up"),
    "read-only": (failing_writes(OSError(errno.EROFS, os.strerror(errno.EROFS))), "cannot be written"),
}


@pytest.mark.parametrize(
    "fetching", ["configs", *(pytest.param(x, marks=pytest.mark.full) for x in ("weights", "a LoRA"))]
)
@pytest.mark.parametrize("trouble", TROUBLES)
def test_each_trouble_has_its_own_cause_and_remedy(hub, monkeypatch, trouble, fetching):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
    source = ModelSource("lab/video") if fetching == "weights" else None
    cause, words = TROUBLES[trouble]
    cause(hub, monkeypatch)
    with pytest.raises(UserError, match=words) as raised:
        if fetching == "a LoRA":
            locate("lab/video/vae", None, alone=True)
        else:
            (source or ModelSource("lab/video")).weights("vae")
    assert str(raised.value).startswith("`lora.init_from`" if fetching == "a LoRA" else "`model.path`")
    assert ("spelling" in str(raised.value)) == (trouble == "absent")


@pytest.mark.parametrize("revision", ["v9", "0" * 40, "refs/pr/9"])
def test_a_missing_revision_is_named(hub, revision):
    with pytest.raises(UserError, match=f"has no branch, tag or commit `{revision}`. Correct `model.revision`"):
        ModelSource("lab/video", revision)
