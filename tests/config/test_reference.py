"""The pages that name recipe keys agree with the schema."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

from finetune import Recipe
from finetune.cli import main
from finetune.config.keys import schema_keys
from finetune.config.model import Component
from finetune.config.training import OptimizerSettings
from finetune.optim.kinds import default_lr
from finetune.sampling.specs import VideoSpec
from tests.support.media import write_clip, write_still

DOCS = Path(__file__).parents[2] / "docs"
KEYS = set(dict(schema_keys(Recipe))) | {f"model.files.{name}" for name in Component.__args__} | {"method.beta"}


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def keys_named(text):
    found = re.findall(rf"`((?:{'|'.join(Recipe.model_fields)})\.[\w.]+)[`:]", text)
    return {key.replace(".N.", ".") for key in found if not key.endswith((".py", ".json"))}


def test_the_reference_is_up_to_date():
    render = runpy.run_path(str(DOCS / "generate_reference.py"))["render"]
    is_current = page("recipe.md") == render(page("recipe.md"))
    assert is_current, "docs/recipe.md is stale. Run: python docs/generate_reference.py"


def test_the_reference_has_every_key_with_its_facts():
    text = page("recipe.md")
    assert keys_named(text) >= {key for key, _ in schema_keys(Recipe) if "." in key}
    assert "| `lora.rank` | integer ≥ 1 and ≤ 16384 | `32` | refused | The rank of the LoRA" in text
    assert "| `data.sources.N.buckets.N.frames` | integer ≥ 1 and ≤ 100000 | required | noticed |" in text


def test_the_defaults_that_the_reference_spells_out_are_the_real_ones():
    rows = [line.split(" | ") for line in page("recipe.md").splitlines() if line.startswith("| `")]
    shown = {cells[0].strip("|` "): cells[2] for cells in rows if len(cells) == 5}
    cases = [("adamw", True), ("adamw", False), ("prodigy", True)]
    rates = [default_lr(OptimizerSettings(name=name), lora=lora) for name, lora in cases]
    assert [float(rate) for rate in re.findall("`(.*?)`", shown["optimizer.lr"])] == rates
    assert shown["validation.steps"].startswith(f"`{VideoSpec.steps}`;")
    assert shown["validation.seed"] == f"`{VideoSpec.seed}`"
    assert shown["data.sources.N.frames"] == "as `data.frames`"
    assert not [key for key, default in shown.items() if default == "`null`"], "give these an `unset=`"


def test_the_references_examples_load(tmp_path):
    recipe, command = (re.search(rf"```{kind}\n(.*?)```", page("recipe.md"), re.DOTALL)[1] for kind in ("yaml", "bash"))
    (tmp_path / "my.yaml").write_text(recipe, encoding="utf-8")
    loaded = Recipe.load(tmp_path / "my.yaml", shlex.split(command)[4:])
    assert (loaded.train.steps, loaded.lora) == (500, None)
    assert [source.path for source in loaded.data.sources] == ["clips", "portraits"]


@pytest.mark.parametrize("name", ["migrating.md", "recipe.md", "research.md", "windows.md"])
def test_a_page_names_only_keys_and_values_that_exist(name):
    text = page(name)
    assert keys_named(text)
    assert not keys_named(text) - KEYS
    base = Recipe.model_validate({"output_dir": "run", "model": {"path": "model"}})
    for key, value in re.findall(r"`([\w.]+): ([^`]+)`", text):
        base.with_overrides([f"{key}={value}"])


def test_other_trainers_layouts_are_read_as_the_page_says(new_recipe, tmp_path, capsys):
    write_still(tmp_path / "pipe/a.png", 64, 64, caption="with a mask")
    write_still(tmp_path / "pipe/masks/a.jpg", 64, 64, seed=1)
    row = {"video_path": str(write_clip(tmp_path / "musubi/b.mp4")), "caption": "from a row"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row), encoding="utf-8")
    sources = [{"path": tmp_path / "pipe", "resolution": side} for side in (32, 64)] + [tmp_path / "rows.jsonl"]
    recipe = new_recipe({"data.sources": sources, "data.resolution": 32, "data.frames": 9})
    (tmp_path / "my.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
    capsys.readouterr()
    assert main(["plan", "--recipe", str(tmp_path / "my.yaml"), "--json", "--no-memory"]) == 0
    samples = json.loads(capsys.readouterr().out)["samples"]
    assert sorted((sample["caption"], sample["bucket"], sample["masked"]) for sample in samples) == [
        ("from a row", [9, 32, 32], False),
        ("with a mask", [1, 32, 32], True),
        ("with a mask", [1, 64, 64], True),
    ]
