"""Every recipe of docs/conditions.md, as written. A tiny model stands in the released one's place."""

import re
import shlex
from pathlib import Path

import pytest

from finetune import Recipe
from finetune.artifacts.run_folder import RunFolder
from finetune.cli import main
from tests.support.media import write_clip, write_still
from tests.support.tiny.wan import RELEASED

GUIDE = (Path(__file__).parents[2] / "docs/conditions.md").read_text(encoding="utf-8")
RECIPES = {re.search(r"outputs/\S+", text)[0]: text for text in re.findall(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)}
SMALL = ["data.resolution=64", "data.frames=33", "data.workers=0", "train.steps=2", "validation.steps=1"]


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("output", RECIPES)
def test_a_recipe_trains_and_makes_its_samples(output, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text(RECIPES[output], encoding="utf-8")
    recipe = Recipe.load("my.yaml")
    write_clip("my_clips/dance.mp4", 40, 48, 64, caption="a dance")
    for name, kind in recipe.data.inputs.items():
        write_still(f"my_clips/dance.{name}.png", *((48, 64) if kind == "aligned" else (90, 40)), seed=1)
    for seed, file in enumerate(re.findall(r"\w+\.(?:png|mp4)", RECIPES[output])):
        write_clip(file, 40, seed=seed) if file.endswith(".mp4") else write_still(file, 90, 40, seed=seed)
    model = tiny_model(RELEASED[recipe.model.path].variant)

    assert main(["train", "--recipe", "my.yaml", f"model.path={model}", *SMALL]) == 0
    assert len(RunFolder(Path(output)).sample_videos(2)) == len(recipe.validation.prompts)
    if recipe.validation.prompts:
        assert all(sample["inputs"] for sample in list(RunFolder(Path(output)).validation)[-1]["samples"])
    for command in re.findall(rf"^finetune (sample {output} .*)", GUIDE, re.MULTILINE):
        assert main(shlex.split(command)) == 0
