"""`finetune plan` for every bundled recipe, on the released models' configs.

FINETUNE_TEST_CONFIGS names a folder of those, laid out as pipelines. It needs no weights and no tokenizers.
"""

import json
import os
import shutil
from functools import cache
from pathlib import Path

import pytest

from finetune import Recipe
from finetune.cli import main
from finetune.config.bundled import bundled_recipes
from tests.support.media import write_clip
from tests.support.released import write_released
from tests.support.tiny.parts import byte_tokenizer

CONFIGS = os.environ.get("FINETUNE_TEST_CONFIGS")
pytestmark = pytest.mark.skipif(not CONFIGS, reason="FINETUNE_TEST_CONFIGS is not set")

# A model that has no folder of its own is planned on a sibling's, with the changes that bear on a plan.
FOLDERS = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": "wan21-t2v-1.3b",
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": "wan21-t2v-14b",
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": "wan21-i2v-14b",
    "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers": "wan21-i2v-14b",
    "Wan-AI/Wan2.1-VACE-1.3B-diffusers": "wan21-t2v-1.3b",
    "Wan-AI/Wan2.1-VACE-14B-diffusers": "wan21-t2v-14b",
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": "wan22-ti2v-5b",
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": "wan22-t2v-a14b",
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": "wan22-i2v-a14b",
    "Skywork/SkyReels-V2-DF-1.3B-540P-Diffusers": "skyreels-df-1.3b",
    "Skywork/SkyReels-V2-DF-14B-540P-Diffusers": "skyreels-df-1.3b",
    "Lightricks/LTX-Video": "ltx-2b",
    "Lightricks/LTX-Video-0.9.5": "ltx-13b",
    "Lightricks/LTX-Video-0.9.7-dev": "ltx-13b",
    "hunyuanvideo-community/HunyuanVideo": "hunyuan-video",
    "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v": "hunyuan-video15",
    "THUDM/CogVideoX-2b": "cogvideox-2b",
    "THUDM/CogVideoX-5b": "cogvideox-5b",
    "THUDM/CogVideoX-5b-I2V": "cogvideox-5b-i2v",
    "THUDM/CogVideoX1.5-5B": "cogvideox15-t2v",
    "THUDM/CogVideoX1.5-5B-I2V": "cogvideox15-i2v",
    "nvidia/Cosmos-1.0-Diffusion-7B-Text2World": "cosmos1-t2v-7b",
    "nvidia/Cosmos-1.0-Diffusion-7B-Video2World": "cosmos1-t2v-7b",
    "nvidia/Cosmos-Predict2-2B-Video2World": "cosmos2-i2v-2b",
    "nvidia/Cosmos-Predict2-14B-Video2World": "cosmos2-i2v-2b",
    "models/Cosmos-Predict2.5-2B": "cosmos25-2b",
    "black-forest-labs/FLUX.1-dev": "flux1-dev",
}


def vace(layers):
    """What diffusers' convert_wan_to_diffusers.py adds to the text-to-video model of the same size."""
    model = "WanVACETransformer3DModel"
    return {
        "model_index.json": {"_class_name": "WanVACEPipeline", "transformer": ["diffusers", model]},
        "transformer/config.json": {"_class_name": model, "vace_layers": list(layers), "vace_in_channels": 96},
    }


CHANGES = {
    "Wan-AI/Wan2.1-VACE-1.3B-diffusers": vace(range(0, 30, 2)),
    "Wan-AI/Wan2.1-VACE-14B-diffusers": vace(range(0, 40, 5)),
    "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers": {
        "transformer/config.json": {"pos_embed_seq_len": 514},
        "scheduler/scheduler_config.json": {"flow_shift": 16.0},
    },
    "nvidia/Cosmos-1.0-Diffusion-7B-Video2World": {
        "model_index.json": {"_class_name": "CosmosVideoToWorldPipeline"},
        "transformer/config.json": {"in_channels": 17},
    },
}
# For a wide, an upright and a square clip: frames, height and width.
MAKERS_SIZES = {
    "cogvideox-": [[49, 480, 720]] * 3,
    "cogvideox15-t2v": [[81, 768, 1360]] * 3,
    "cogvideox15-i2v": [[81, 768, 1360], [81, 1360, 768], [81, 768, 768]],
    "cosmos1-": [[121, 704, 1280], [121, 1280, 704], [121, 960, 960]],
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("plans")
    for index, (height, width) in enumerate([(36, 64), (64, 36), (48, 48)]):
        write_clip(home / f"clips/{index}.mp4", frames=60, height=height, width=width, fps=8, caption="waves")
    return home


@cache
def clips_with(home, *inputs):
    if not inputs:
        return home / "clips"
    folder = shutil.copytree(home / "clips", home / "-".join(inputs))
    for clip in list(folder.glob("*.mp4")):
        for name in inputs:
            shutil.copyfile(clip, clip.with_suffix(f".{name}.mp4"))
    return folder


@pytest.fixture
def plan(home, tiny_model, capsys):
    def run(name, *overrides, memory=False):
        recipe = Recipe.load(name)
        path, clips = recipe.model.path, clips_with(home, *recipe.data.inputs)
        model = with_tokenizers(home, path) if path in FOLDERS else derived(home, path, tiny_model)
        places = [f"model.path={model}", f"output_dir={home / 'run'}", f"data.sources={clips}"]
        if recipe.lora and recipe.lora.init_from:  # an earlier stage's export
            places += ["lora.init_from=null", f"method.teacher={model}"]
        options = ["--json"] if memory else ["--json", "--no-memory"]
        capsys.readouterr()
        assert main(["plan", "--recipe", name, *options, *places, "data.workers=0", *overrides]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@cache
def derived(home, path, tiny_model):
    """A model that has no folder at all is planned on the configs that its fixture derives."""
    return write_released(path, tiny_model, home / path)


@cache
def with_tokenizers(home, path):
    model = shutil.copytree(Path(CONFIGS, FOLDERS[path]), home / path, copy_function=shutil.copyfile)
    for folder in (model, *model.glob("*/")):
        folder.chmod(0o755)
    names = [name for name in json.loads((model / "model_index.json").read_text()) if name.startswith("tokenizer")]
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages }}"
    for name in names:
        tokenizer.save_pretrained(model / name)
    tokenizers = {name: ["transformers", type(tokenizer).__name__] for name in names}
    for file, changes in [("model_index.json", tokenizers), *CHANGES.get(path, {}).items()]:
        (model / file).write_text(json.dumps(json.loads((model / file).read_text()) | changes))
    return model


def unsupported(found):
    return [warning for warning in found["warnings"] if "makers do not support" in warning]


@pytest.mark.full
@pytest.mark.ci
@pytest.mark.parametrize("name", sorted(bundled_recipes()))
def test_a_bundled_recipe_is_planned_at_sizes_and_levels_that_suit_its_model(name, plan):
    found = plan(name)
    assert (len(found["samples"]), found["skipped"], unsupported(found)) == (3, [], [])
    for prefix, sizes in MAKERS_SIZES.items():
        if name.startswith(prefix):
            assert [sample["bucket"] for sample in found["samples"]] == sizes
    *_, lowest = found["noise_levels"]
    assert lowest["above_0.9"] < 0.5
    if "a14b" in name:
        assert lowest["denoiser"] == "low_noise" and lowest["below_0.5"] >= 0.15


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in sorted(bundled_recipes()) if name.endswith("-lora")])
def test_a_bundled_lora_gets_a_memory_estimate(name, plan):
    memory = plan(name, memory=True)["memory"]
    assert "unavailable" not in memory and all(bucket["modes"]["full"]["device"] > 1e9 for bucket in memory["buckets"])


@pytest.mark.full
@pytest.mark.parametrize("stage", ["causal", "dmd", "self-forcing"])
def test_each_stage_of_a_world_model_fits_eight_cards_of_80_gb(stage, plan):
    found = plan(f"wan21-t2v-1.3b-{stage}-lora", "memory.device_gb=71", "--processes=8", memory=True)
    print([(one["bucket"], one["modes"]["full"]["device"], one["plan"]) for one in found["memory"]["buckets"]][-1])
    assert [81, 480, 832] in [bucket["bucket"] for bucket in found["memory"]["buckets"]]
    assert all(bucket["plan"]["device"] <= 71e9 for bucket in found["memory"]["buckets"])


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("cogvideox-t2v-5b-lora", "data.resolution=720x480"),
        ("cogvideox-t2v-5b-lora", "data.frames=57"),
        ("cogvideox15-t2v-5b-lora", "data.resolution=1360x768"),
        ("cogvideox15-i2v-5b-lora", "data.frames=41"),
        ("cosmos1-t2v-7b-lora", "data.frames=57"),
    ],
)
def test_a_size_that_the_makers_do_not_support_gets_a_warning(name, override, plan):
    assert len(unsupported(plan(name, override))) == 1


def test_ltx_keeps_middle_levels_at_its_largest_size(plan):
    largest = "data.buckets=[{frames: 121, height: 704, width: 1216}]"
    (limited,), (free,) = (
        plan("ltx-t2v-2b-lora", largest, *more)["noise_levels"] for more in ([], ["objective.max_shift=1000"])
    )
    assert limited["above_0.9"] < 0.5 and free["above_0.9"] > 0.99
