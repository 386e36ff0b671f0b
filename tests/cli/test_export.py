"""`finetune export` on real runs."""

import copy
import json
import shutil

import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file

from finetune import Trainer
from finetune.cli import main
from tests.support.exports import assert_same, loaded_deltas, true_deltas
from tests.support.hub import stand_in_hub
from tests.support.made_up_run import write_lines
from tests.support.media import write_clip
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import small_recipe, weights_of
from tests.support.tiny import SHALLOW

FILE = "pytorch_lora_weights.safetensors"
SMALL = {"data.buckets": [{"frames": 5, "height": 32, "width": 32}], "data.workers": 0, "train.batches_per_step": 2}


def output_of(model):
    generator = torch.Generator().manual_seed(0)
    latents, text = torch.randn(1, 16, 2, 4, 4, generator=generator), torch.randn(1, 7, 24, generator=generator)
    with torch.no_grad():
        return model(latents, torch.tensor([640.0]), text, return_dict=False)[0]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for index in range(2):
        write_clip(folder / f"{index}.mp4", 5, 32, 32, seed=index, caption=f"waves {index}")
    return folder


@pytest.fixture(scope="module")
def trained(tiny_model, clips, tmp_path_factory):
    """Three steps at rank 4 and alpha 16, of which only the last keeps its checkpoint; and the output after each."""
    keys = {"lora.alpha": 16, "optimizer.lr": 1e-2, "train.ema": 0.5, "checkpoint": {"every": 1, "keep": 1}}
    recipe = small_recipe(tiny_model(SHALLOW), clips, tmp_path_factory.mktemp("run"), SMALL | keys)
    with Trainer(recipe) as trainer:
        outputs = {trainer.step().step: output_of(trainer.model) for _ in range(3)}
        weights = {name.removeprefix("transformer/"): tensor for name, tensor in weights_of(trainer).items()}
    assert not torch.allclose(outputs[2], outputs[3], atol=1e-3)
    return recipe.output_dir, outputs, weights


@pytest.fixture
def run(trained, tmp_path):
    """A copy, so every test also shows that a run can be moved."""
    return shutil.copytree(trained[0], tmp_path / "moved ünï")


def export(run, *arguments):
    return main(["export", str(run), *map(str, arguments)])


@pytest.mark.parametrize("format", ["diffusers", "comfyui", "merged"])
@pytest.mark.parametrize("step", [None, 2])
def test_every_format_of_any_step_gives_the_trainer_s_output(trained, run, tiny_model, format, step):
    assert [path.name for path in (run / "checkpoints").glob("step-*")] == ["step-000003"]
    assert export(run, "--format", format, *(["--step", step] if step else [])) == 0
    pipe = WanPipeline.from_pretrained(run / "export" if format == "merged" else tiny_model(SHALLOW))
    if format != "merged":
        pipe.load_lora_weights(load_file(run / "export" / FILE))  # a dict has no metadata
    torch.testing.assert_close(output_of(pipe.transformer), trained[1][step or 3])


def test_the_moving_average(trained, run, tmp_path, capsys):
    assert export(run, "--ema", "--output", tmp_path / "ema") == 0
    assert json.loads((tmp_path / "ema/export.json").read_text())["ema"] is True
    name = "transformer.blocks.0.attn1.to_q.lora_B.weight"
    steps = [load_file(run / f"snapshots/step-{step:06d}" / FILE)[name] for step in (1, 2, 3)]
    average = load_file(tmp_path / "ema" / FILE)[name]
    # Whatever its warm-up, it is one weighted sum of the steps (B starts at zero), and not the last of them.
    basis = torch.stack(steps, dim=-1).flatten(0, 1)
    shares = torch.linalg.lstsq(basis, average.reshape(-1, 1)).solution
    torch.testing.assert_close(basis @ shares, average.reshape(-1, 1))
    assert (shares > 0).all() and shares[-1] < 0.99
    assert export(run, "--ema", "--step", 2) == 2
    assert "holds no moving average" in capsys.readouterr().err


def test_the_best_step_is_the_saved_one_with_the_lowest_held_out_loss(trained, run, tiny_model, tmp_path, capsys):
    file = tmp_path / "some/name.safetensors"
    assert export(run, "--step", "best", "--output", file) == 2
    assert "has a held-out loss" in capsys.readouterr().err
    losses = {0: 0.1, 1: 0.5, 2: 0.3, 3: 0.4}  # step 0 is not saved
    write_lines(run / "validation.jsonl", [{"step": step, "loss": loss} for step, loss in losses.items()])
    assert export(run, "--step", "best", "--output", file) == 0
    assert capsys.readouterr().out.endswith(f"Exported to {file}\n")
    pipe = WanPipeline.from_pretrained(tiny_model(SHALLOW))
    pipe.load_lora_weights(load_file(file))
    torch.testing.assert_close(output_of(pipe.transformer), trained[1][2])
    assert export(run, "--step", "best", "--ema", "--dtype", "bf16", "--output", file.parent) == 0
    average = load_file(file.parent / f"{run.name}_000003_ema.safetensors")  # only step 3 has its average still
    assert {tensor.dtype for tensor in average.values()} == {torch.bfloat16}


def test_wrong_requests_name_their_cause_and_write_nothing(run, tmp_path, capsys):
    def refused(words, *arguments, folder=run):
        assert export(folder, *arguments) == 2
        assert words in capsys.readouterr().err
        assert not (run / "export").exists()

    refused("is not a run", folder=tmp_path)
    refused("Choose among steps 1, 2, 3", "--step", 7)
    refused("neither a step's number nor `best`", "--step", "last")
    refused("--push uploads an export's own folder", "--push", "me/fox", "--output", tmp_path / "fox.safetensors")
    refused("--public goes with --push", "--public")
    refused("not a repository's name", "--push", "a/b/c")
    refused("not one of reeltune's exports", "--output", run / "snapshots")
    snapshot = run / "snapshots/step-000001" / FILE
    snapshot.write_bytes(snapshot.read_bytes()[:-8])
    refused(f"{snapshot} is a truncated", "--step", 1)
    shard = next((run / "checkpoints/step-000003").glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[::-1])
    refused(f"{shard.parent} is damaged")
    for name in ("checkpoints", "snapshots"):
        shutil.rmtree(run / name)
    refused("has saved no step yet")


def test_nothing_reaches_the_hub_without_push(run, tmp_path, monkeypatch, capsys):
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        assert export(run) == 0
        assert not hub.repositories
        assert export(run, "--push", "me/waves") == 0
    assert hub.repositories["me/waves"].private
    assert hub.repositories["me/waves"].files[FILE] == (run / "export" / FILE).read_bytes()
    assert f"Pushed to {hub.url}/me/waves" in capsys.readouterr().out


def test_a_run_continues_from_an_export_at_another_rank_and_alpha(trained, run, tiny_model, clips, tmp_path):
    assert export(run, "--format", "comfyui") == 0
    lora = {"rank": 8, "alpha": 2, "init_from": run / "export"}
    with Trainer(small_recipe(tiny_model(SHALLOW), clips, tmp_path / "next", SMALL | {"lora": lora})) as trainer:
        assert_same(loaded_deltas(trainer.model), true_deltas(trained[2]))


def train_sharded(recipe):
    with Trainer(recipe) as trainer:
        trainer.fit(until=2)
        return weights_of(trainer), output_of(trainer.model)


@pytest.mark.slow
def test_a_full_finetune_on_two_ranks_loads_with_from_pretrained(tiny_model, clips, tmp_path):
    recipe = small_recipe(tiny_model(SHALLOW), clips, tmp_path, SMALL | {"lora": None, "optimizer.lr": 1e-6})
    weights, output = run_ranks(train_sharded, 2, recipe, env=FSDP2)[0]
    assert export(tmp_path) == 0
    config = json.loads((tmp_path / "export/transformer/config.json").read_text())
    assert config["_class_name"] == "WanTransformer3DModel"
    model = WanPipeline.from_pretrained(tmp_path / "export").transformer
    loaded = {f"transformer/{name}": tensor for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(loaded, weights, rtol=0, atol=0)
    # Copied, because kernels round differently on the unaligned memory of a mapped file.
    assert torch.equal(output_of(copy.deepcopy(model)), output)
    assert not torch.allclose(
        output_of(WanPipeline.from_pretrained(tiny_model(SHALLOW)).transformer), output, atol=1e-5
    )
