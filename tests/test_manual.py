"""The manual's commands, recipes, links and paths, as written. A tiny model stands in the released one's place."""

import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from finetune import Recipe
from finetune.cli import main
from tests.support.footage import boxed, scene, write_edit
from tests.support.launches import ROOT, WarmLauncher, finish
from tests.support.media import write_clip, write_still
from tests.support.ranks import free_port
from tests.support.runs import metrics, status
from tests.support.tiny import SHALLOW

SMALL = ["data.resolution=32", "data.frames=5", "checkpoint.every=1", "validation.steps=2"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The sources that docs/migrating.md cites.
OF_OTHER_PROJECTS = {
    "docs/args.md",
    "docs/dataset/README.md",
    "docs/dataset_config.md",
    "docs/wan.md",
    "examples/dataset.toml",
    "examples/main_example.toml",
    "examples/training/sft/wan/crush_smol_lora/train.sh",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(page, program):
    lines = "".join(blocks(page, "bash")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


@pytest.fixture
def clone(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("finetune", "accelerate_configs"):
        Path(name).symlink_to(ROOT / name)
    # A folder of that name goes before the Hub, for diffusers too.
    Path("Wan-AI").mkdir()
    Path("Wan-AI/Wan2.1-T2V-1.3B-Diffusers").symlink_to(tiny_model(SHALLOW))
    write_clip(Path("my_clips/beach.mp4"), caption="a wave breaks on a beach")
    write_clip(Path("my_clips/cliff.mp4"), seed=1, caption="a cliff")
    write_still(Path("my_clips/portrait.jpg"), seed=2, caption="a portrait")


@pytest.mark.slow
def test_the_readme(clone):
    # CI runs `make test` itself, and tests/demo runs the demo.
    assert commands("README.md", "make") == [["demo"], ["test"]]
    doctor, *others = commands("README.md", "finetune")
    assert doctor == ["doctor"]  # which tests/doctor runs
    for command in others:
        assert main([*command, *SMALL, "train.steps=1"]) == 0
    [(_, *launch)] = commands("README.md", "accelerate")
    arguments = [f"--main_process_port={free_port()}", *launch, *SMALL, "train.steps=2"]
    exit_status, output = finish(WarmLauncher(arguments, dict(os.environ), Path.cwd() / "launch.log", Path.cwd()))
    assert exit_status == 0, output
    assert status("outputs/wan21-t2v-1.3b-lora") == {"version": 1, "state": "done", "step": 2}
    assert "(context 2)" in Path("outputs/wan21-t2v-1.3b-lora/summary.json").read_text()
    assert [len(line["samples"]) for line in metrics("outputs/wan21-t2v-1.3b-lora")] == [1, 1]

    [snippet], names = blocks("README.md", "python"), {}
    exec(snippet, names)
    assert len(names["pipe"].get_active_adapters()) == 1


@pytest.mark.slow
def test_the_first_run(clone):
    Path("my.yaml").write_text(blocks("docs/first-run.md", "yaml")[0])
    for command in commands("docs/first-run.md", "finetune"):
        command = [{"1000": "1", "2000": "2"}.get(word, word) for word in command]
        if "--recipe" in command:
            command += [*SMALL, "train.steps=2"]
        assert main(command) == 0
    assert len(list(Path("previews").glob("*.png"))) == 3
    assert list(Path("outputs/my-lora/samples").glob("*/grid.mp4"))


@pytest.mark.slow
def test_the_character_guide(tmp_path, tiny_model, monkeypatch):
    page = "docs/character-lora.md"
    monkeypatch.chdir(tmp_path)
    Path("Wan-AI").mkdir()
    Path("Wan-AI/Wan2.2-T2V-A14B-Diffusers").symlink_to(tiny_model("wan22-a14b-t2v"))
    write_edit("footage/episode.mp4", boxed(scene(0, 18), rows=8), boxed(scene(1, 18), rows=8))
    write_still("footage/photos/beach.jpg")
    captioner = SimpleNamespace(describe=lambda frames, fps: "on a beach")
    monkeypatch.setattr("finetune.footage.captioner.Captioner", lambda name, prompt: captioner)
    Path("fox.yaml").write_text(blocks(page, "yaml")[0])
    prepare, plan, train = commands(page, "finetune")
    small = ["data.resolution=32", "train.steps=2", "validation.steps=2", "validation.frames=5"]
    assert [main(prepare), main([*plan, "--no-memory", *small]), main([*train, *small])] == [0, 0, 0]
    assert Path("dataset/index.html").exists() and Path("previews/index.html").exists()
    named = blocks(page, "text")[1].replace("002000", "000002").split()
    assert sorted(Path("outputs/fox/loras").iterdir()) == list(map(Path, named))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_into_the_repository_exists(page):
    folders = "accelerate_configs|benchmarks|docs|examples|finetune|notebooks|recipes|scripts|tests"
    text = page.read_text(encoding="utf-8")
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w./-]*[\w/]", text)
    modules = re.findall(rf"-m ((?:{folders})\.[\w.]*\w)", text)
    missing = [path for path in paths if not (ROOT / path).exists()]
    for module in modules:
        path = ROOT / module.replace(".", "/")
        if not (path.with_suffix(".py").is_file() or (path / "__main__.py").is_file()):
            missing.append(module)
    assert [path for path in missing if path not in OF_OTHER_PROJECTS] == []


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")], ids=lambda page: page.name)
def test_every_recipe_loads(page, tmp_path):
    for block in blocks(page, "yaml"):
        is_whole = "output_dir" in yaml.safe_load(block)
        base = "" if is_whole or "extends" in yaml.safe_load(block) else "extends: wan21-t2v-1.3b-lora\n"
        (tmp_path / "my.yaml").write_text(base + block, encoding="utf-8")
        recipe = Recipe.load(tmp_path / "my.yaml")
        assert recipe.data.sources or not is_whole, f"This recipe names no data:\n{block}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
