"""Training and exporting from single files, with the pipeline's own weights deleted."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from diffusers import WanPipeline
from safetensors.torch import load_file, save_file

from finetune import Recipe, Trainer
from finetune.cli import main
from tests.support import single_files
from tests.support.media import write_clip
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import assert_same_run, observe, small_recipe
from tests.support.single_files import split_into_files, stock_tensors

pytestmark = pytest.mark.slow

SMALL = {"data.buckets": [{"frames": 9, "height": 64, "width": 32}], "data.workers": 0, "train.batches_per_step": 2}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for index in range(2):
        write_clip(folder / f"{index}.mp4", 9, 64, 32, seed=index, fps=30, caption=f"waves {index}")
    return folder


@pytest.fixture
def recipe_for(clips, tmp_path):
    """All of a test's runs share one cache, so a stale entry would show."""

    def recipe(name, model, files=None, **keys):
        shared = {"model.files": files or {}, "data.cache_dir": tmp_path / "cache", "data.fps": 30}
        return small_recipe(model, clips, tmp_path / name, SMALL | shared | keys)

    return recipe


def losses(recipe):
    return [report.loss for report in observe(recipe, 2).reports]


EVERY_NAMING = ("original", "comfyui", "diffusers")
FAMILIES = dict.fromkeys(("wan21-t2v", "wan21-i2v", "wan22-ti2v", "wan22-a14b-t2v", "wan22-a14b-i2v"), "wan")
FAMILIES |= {"wan21-flf2v": "wan", "ltx-t2v": "ltx", "hunyuan-video": "hunyuan"}


@pytest.mark.parametrize(
    ("variant", "family", "namings"),
    [
        ("wan22-a14b-t2v", "wan", ["original"]),
        *(pytest.param(*pair, EVERY_NAMING, marks=pytest.mark.full) for pair in FAMILIES.items()),
    ],
)
def test_each_naming_has_the_losses_of_the_folder(tiny_model, tmp_path, recipe_for, variant, family, namings):
    model = single_files.with_released_layers(tiny_model(variant), tmp_path)
    expected = losses(recipe_for("stock-run", model))
    for naming in namings:
        bare, files = split_into_files(model, tmp_path / naming, family, naming)
        assert losses(recipe_for(f"{naming}/run", bare, files)) == expected


@pytest.mark.full
def test_scaled_fp8_trains_as_its_dequantised_weights(tiny_model, tmp_path, recipe_for):
    bare, files = split_into_files(tiny_model(), tmp_path, "wan", "original")
    plain = dict(files)
    for name in ("transformer", "text_encoder"):
        stored, metadata, values = single_files.quantise(load_file(files[name]), "older")
        files[name], plain[name] = tmp_path / f"{name}_fp8.safetensors", tmp_path / f"{name}_fp32.safetensors"
        save_file(stored, files[name], metadata)
        save_file(values, plain[name])
    assert losses(recipe_for("fp8", bare, files)) == losses(recipe_for("fp32", bare, plain))


@pytest.mark.parametrize("name", ["vae", pytest.param("text_encoder", marks=pytest.mark.full)])
def test_the_cache_and_a_whole_export_follow_the_files(tiny_model, tmp_path, recipe_for, name):
    before = losses(recipe_for("stock-run", tiny_model(), lora=None))
    other = {key: tensor * 1.25 for key, tensor in stock_tensors(tiny_model(), name).items()}
    save_file(single_files.NAMINGS["wan"]["original"][name](other), tmp_path / "other.safetensors")
    with Trainer(recipe_for("run", tiny_model(), {name: tmp_path / "other.safetensors"}, lora=None)) as trainer:
        assert trainer.step().loss != pytest.approx(before[0], rel=1e-5)
        exported = getattr(WanPipeline.from_pretrained(trainer.export()), name).state_dict()
    assert all(torch.equal(exported[key], tensor) for key, tensor in other.items())


@pytest.mark.full
def test_two_ranks_read_their_shards_of_fused_layers(tiny_model, tmp_path, recipe_for):
    model = tiny_model("hunyuan-video")
    bare, files = split_into_files(model, tmp_path, "hunyuan", "comfyui")
    ranks = run_ranks(observe, 2, recipe_for("sharded", bare, files), 2, env=FSDP2)
    assert_same_run(ranks, observe(recipe_for("stock-run", model), 2))


@pytest.mark.gpu
def test_gpus_train_from_single_files_as_a_cpu_does_from_the_folder(tiny_model, tmp_path, recipe_for):
    bare, files = split_into_files(tiny_model(), tmp_path, "wan", "comfyui")
    recipe = recipe_for("files", bare, files, **{"data.cache_dir": tmp_path / "gpu-cache"})
    found = run_ranks(observe, min(2, torch.cuda.device_count()), recipe, 2, env=FSDP2, gpu=True)[0]
    expected = run_ranks(observe, 1, recipe_for("folder", tiny_model()), 2)[0]
    assert [one.loss for one in found.reports] == pytest.approx([one.loss for one in expected.reports], rel=2e-3)


def test_the_page_s_recipe_trains_and_exports(tiny_model, clips, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/comfyui-files.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1], encoding="utf-8")
    bare, files = split_into_files(tiny_model(), tmp_path, "wan", "comfyui")
    named = Recipe.load("my.yaml").model.files
    for name, path in named.items():
        Path(path).parent.mkdir(parents=True)
        files[name].rename(path)
    tiny = [f"model.path={bare}", f"data.sources=[{clips}]", "data.fps=30", "train.steps=1"]
    tiny += [f"{key}={yaml.safe_dump(value, default_flow_style=True).splitlines()[0]}" for key, value in SMALL.items()]
    train, export = (line.split()[1:] for line in re.findall(r"^finetune .*", page, re.MULTILINE))

    assert main([*train, *tiny, f"model.files.vae={named['transformer']}"]) == 2
    assert "looks like a Wan denoiser" in capsys.readouterr().err
    assert main([*train, *tiny]) == main(export) == 0
    lora = load_file(export[-1])
    assert lora["diffusion_model.blocks.0.self_attn.q.lora_B.weight"].any()
