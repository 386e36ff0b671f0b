"""One run builds on another's export: the modules that a family adds go on from where they were."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from finetune import Trainer, UserError, load_export
from tests.support.exports import run_snippet
from tests.support.media import write_clip
from tests.support.runs import FULL, assert_same_tensors, weights_of
from tests.support.videos import difference

pytestmark = pytest.mark.shallow

ADDED = "added_modules.safetensors"
STOCK = {"model.family": "auto"}


@pytest.fixture(scope="module")
def world(new_recipe, tmp_path_factory):
    clips = tmp_path_factory.mktemp("walks")
    write_clip(clips / "a.mp4", caption="a ball")
    np.save(clips / "a.actions.npy", np.arange(18).reshape(9, 2) / 9)
    keys = {
        "model.family": "examples.world_family:WorldWan",
        "data": {"sources": [clips], "extras": {"actions": "per_frame"}},
        "objective.causal": {"frames": 1, "context": 1},
        "train": {"steps": 2, "batches_per_step": 1},
        "optimizer.lr": 0.02,
        "validation": {"steps": 2, "guidance": 2, "negative_prompt": "```\nnot 'code'"},
    }
    return lambda *more: new_recipe(keys, *more)


@pytest.fixture(scope="module", params=[{}, FULL], ids=["lora", "full"])
def first(request, world):
    """A first stage's keys, its export, its action encoder, and a video of its own."""
    with Trainer(world(request.param)) as trainer:
        trainer.fit()
        encoder = {name: value for name, value in weights_of(trainer).items() if "action_encoder" in name}
        video = trainer.generate("your prompt", extras={"actions": np.ones((9, 2))}).frames
    export = trainer.recipe.output_dir / "export"
    keys = FULL | {"model.path": export} if request.param else {"lora.init_from": export}
    return keys, export, encoder, video


def test_the_next_stage_starts_from_the_trained_encoder(first, world):
    keys, _, encoder, _ = first
    assert encoder["transformer/action_encoder.2.weight"].any()
    second = weights_of(Trainer(world(keys, {"seed": 1})))
    assert_same_tensors({name: second[name] for name in encoder}, encoder, 0)


def test_nothing_trained_is_left_out_in_silence(first, world, caplog, tmp_path):
    keys, export, _, _ = first
    if "lora.init_from" not in keys:
        Trainer(world(keys, STOCK))
        assert "trained module `action_encoder`, which wan does not add" in caplog.text
        return
    with pytest.raises(UserError, match="also holds the trained module `action_encoder`"):
        Trainer(world(keys, STOCK))
    fresh = weights_of(Trainer(world({"lora.init_from": export / "pytorch_lora_weights.safetensors"})))
    assert not fresh["transformer/action_encoder.2.weight"].any() and "name the folder" in caplog.text

    (tmp_path / "pytorch_lora_weights.safetensors").write_bytes(
        (export / "pytorch_lora_weights.safetensors").read_bytes()
    )
    save_file({name: value[:1] for name, value in load_file(export / ADDED).items()}, tmp_path / ADDED)
    with pytest.raises(UserError, match=r"`action_encoder\.0\.bias` is \(1,\) in .* but \(128,\)"):
        Trainer(world({"lora.init_from": tmp_path}))


def test_the_cards_code_makes_the_trainers_video(first):
    _, export, _, video = first
    np.save(export / "actions.npy", np.ones((9, 2)))
    variables = run_snippet(export)
    assert difference(variables["video"].frames, video) <= 1 and (export / "video.mp4").exists()
    size = {"frames": 9, "height": video.shape[1], "width": video.shape[2]}
    by_recipe = load_export(export, export.parent / "recipe.yaml")
    assert difference(by_recipe.generate("your prompt", extras={"actions": -np.ones((9, 2))}, **size).frames, video) > 1
    with pytest.raises(UserError, match="not the folder of an export"):
        load_export(export.parent, variables["recipe"])
    with pytest.raises(UserError, match="Give `frames`"):
        by_recipe.generate("a ball")
