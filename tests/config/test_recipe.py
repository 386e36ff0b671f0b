import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import Recipe, UserError
from finetune.config.changes import check_changes
from finetune.config.keys import schema_keys
from finetune.config.recipe import origin_of, own_keys

MINIMAL = "output_dir: out\nmodel:\n  path: some/model\ndata:\n  sources: [clips]\n"


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, *overrides, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return Recipe.load(tmp_path / "recipe.yaml", overrides)

    return load


def test_three_keys_make_a_lora_recipe(load):
    recipe = load()
    assert (recipe.lora.rank, recipe.train.steps, str(recipe.cache_dir)) == (32, 2000, "out/cache")
    assert load(MINIMAL + "lora: null").lora is None


def test_extends_merges_mappings_and_finds_files_beside_the_child(load, tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/middle.yaml").write_text("extends: first.yaml\ntrain: {steps: 7, max_grad_norm: 2}")
    (tmp_path / "bases/first.yaml").write_text("extends: wan21-t2v-1.3b-lora\nlora: {rank: 8}")
    recipe = load("extends: bases/middle.yaml\ntrain: {max_grad_norm: null}")
    assert (recipe.lora.rank, recipe.train.steps, recipe.train.max_grad_norm) == (8, 7, None)
    assert recipe.model.path == "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    assert Recipe.model_validate({"extends": "wan21-t2v-1.3b-lora"}).model == recipe.model


def test_layers_change_neither_their_inputs_nor_an_alias(load):
    text = MINIMAL.replace("[clips]", "[&one {path: a}, *one]")
    assert [source.repeats for source in load(text, "data.sources[0].repeats=3").data.sources] == [3, 1]
    sources = [{"path": "a"}]
    assert load().with_overrides({"data.sources": sources, "data.sources.-1.path": "b"}).data.sources[0].path == "b"
    assert sources == [{"path": "a"}]


def test_one_form_of_a_setting_replaces_the_other(load):
    explicit = "extends: wan21-t2v-1.3b-lora\ndata: {buckets: [{frames: 5, height: 32, width: 32}]}"
    assert load(explicit).data.resolution is None
    assert load(explicit, "data.resolution=256").data.buckets is None
    train = load(MINIMAL + "train: {batches_per_step: 4}", "train.gradient_accumulation_steps=2").train
    assert (train.batches_per_step, train.gradient_accumulation_steps) == ("auto", 2)


def test_overrides_are_typed_by_the_schema(load):
    recipe = load(
        MINIMAL + "  buckets: [{frames: 5, height: 32, width: 32}]",
        *("optimizer.lr=1e-4", "train.compile=false", "data.buckets.0.frames=9", "lora.targets=[to_q, to_k]"),
        *("data.default_caption=wide: a #1 shot", "train.max_grad_norm=null", "output_dir=2026"),
    )
    assert (recipe.optimizer.lr, recipe.train.compile, recipe.train.max_grad_norm) == (1e-4, False, None)
    assert (recipe.data.buckets[0].frames, recipe.lora.targets) == (9, ["to_q", "to_k"])
    assert (recipe.data.default_caption, str(recipe.output_dir)) == ("wide: a #1 shot", "2026")


@pytest.mark.parametrize("caption", ["007", "no", "16:9", "1e3", "${price}", "a ${broken", "'???'", "2026-01-01"])
def test_text_stays_text(load, caption):
    assert load(f"{MINIMAL}  default_caption: {caption}", "seed=1").data.default_caption == caption.strip("'")


@given(st.text(st.characters(exclude_categories=["Cs"])), st.floats(1e-9, 1), st.booleans())
def test_a_stored_recipe_loads_back_equal(tmp_path_factory, caption, rate, full):
    recipe = Recipe.load("wan21-t2v-1.3b-lora", {"data.default_caption": caption, "optimizer.lr": rate})
    recipe = recipe.with_overrides({"lora": None} if full else {})
    path = tmp_path_factory.mktemp("stored") / "recipe.yaml"
    path.write_text(recipe.to_yaml(), encoding="utf-8")
    assert Recipe.load(path).model_dump() == recipe.model_dump()


def test_defaults_fill_only_what_was_left_unset(load):
    recipe = load(MINIMAL + "objective: {timesteps: logit_normal, shift: null}\nlora: null")
    recipe.train.steps = 5
    filled = recipe.with_defaults(
        {"objective": {"timesteps": "uniform", "shift": 3}, "lora": {"rank": 8}, "train": {"steps": 9}, "seed": 4}
    )
    assert (filled.objective.timesteps, filled.objective.shift) == ("logit_normal", 3)
    assert (filled.lora, filled.train.steps, filled.seed) == (None, 5, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_recipe_saved_on_windows(load, encoding):
    text = MINIMAL + "  default_caption: a café by the sea\n"
    assert load(text.replace("\n", "\r\n"), encoding=encoding) == load(text)


def test_a_recipe_pasted_from_a_web_page(load):
    assert load(MINIMAL.replace(" ", "\xa0")) == load()
    recipe = load(MINIMAL, "data.default_caption=voici:\xa0un chat")
    assert load(recipe.to_yaml()).data.default_caption == "voici:\xa0un chat"


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join([f'*{before}'] * 9)}]\n" for before, name in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "train: {stpes: 5}", "`train.stpes` is not a recipe key. Did you mean `train.steps`"),
        (MINIMAL + "train: {lr: 1e-4}", "Did you mean `optimizer.lr`"),
        (MINIMAL + "rank: 8", "Did you mean `lora.rank`"),
        (MINIMAL + "Seed: 8", "Did you mean `seed`"),
        (MINIMAL + "train.steps: 8", "nested keys"),
        (MINIMAL + "  buckets: [{frames: 5, height: 32}]", "`data.buckets.0.width` is required"),
        (MINIMAL + "train: {max_grad_norm: 0}", "`train.max_grad_norm` is '0'.*greater than 0"),
        (MINIMAL + "train: {precision: half}", "'bf16'"),
        (MINIMAL + "train: {batches_per_step: 2, gradient_accumulation_steps: 2}", "not both"),
        (MINIMAL + "optimizer: {lr: nan}", "`optimizer.lr`"),
        (MINIMAL + "optimizer: {schedule: multistep}", "needs `milestones`"),
        (MINIMAL + "lora: 8", "a group of keys"),
        (MINIMAL + "version: 2", "upgrade"),
        (MINIMAL + "seed: 1\nseed: 2", "line 7: `seed` is already set on line 6"),
        (MINIMAL + "train:\n\tsteps: 1", "line 7"),
        (f"```yaml\n{MINIMAL}```", "line 1: ``` is a Markdown code fence"),
        (MINIMAL + "  inputs: {depth: aligned, face: Free}", "`data.inputs.face` is 'Free'.*'free'.*media"),
        ("extends: wan21-t2v-1.3b-lora\nmodel: {files: {unet: a}}", "`model.files.unet`.*'transformer'"),
        ("output_dir: out", "`model` is required"),
        (MINIMAL.replace(" out", ""), "`output_dir` is empty"),
        ("", "holds no `key: value`"),
        ("extends: recipe.yaml", "extends itself"),
        ("extends: wan21-t2v-13b-lora", "Did you mean wan21-t2v-1.3b-lora"),
        ("extends: wan21-t2v-1.3b-lora\nmodel: [a]", "`model` is a list in one recipe"),
        ("a: " + "[" * 5000, "levels deep"),
        ("a: &a [*a]", "aliases"),
        (BOMB, "aliases"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_recipe_says_what_is_wrong(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


@pytest.mark.parametrize(
    "override",
    ["train.steps", "=3", "data.sources.5=x", "data.sources.x=1", "model=[a]", "seed.x=1", "extends=x", "lora=[1"],
)
def test_a_wrong_override_is_a_user_error(load, override):
    with pytest.raises(UserError):
        load(MINIMAL, override)


def test_every_key_is_described_and_says_what_a_change_means():
    for dotted, field in schema_keys(Recipe):
        assert field.description, dotted
        assert field.json_schema_extra["on_resume"] in ("refused", "checked", "noticed", "free"), dotted


def test_more_steps_are_noticed_only_when_the_schedule_stretches(load):
    constant, cosine = load(), load(MINIMAL, "optimizer.schedule=cosine")
    assert check_changes(constant, constant.with_overrides({"train.steps": 9})) == []
    assert check_changes(cosine, cosine.with_overrides({"train.steps": 9})) == ["`train.steps` was 2000 and is now 9"]


def test_loading_a_recipe_or_the_commands_imports_no_torch():
    code = (
        "import sys, finetune, finetune.cli; finetune.Recipe.load('wan21-t2v-1.3b-lora');"
        "finetune.cli.main(['recipes']); assert not {'torch', 'accelerate'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("lora.rank=1000000000", "lora.rank"),
        ("data.buckets=[{frames: 9, height: 16384, width: 16384}]", "data.buckets.0"),
        ("data.resolution=16384", "data.resolution"),
        ("data.frames=1000000001", "data.frames"),
        ("data.batch_size=1000000000", "data.batch_size"),
        ("data.windows=1000000000", "data.windows"),
        ("data.workers=1000000", "data.workers"),
        ("train.batches_per_step=1000000000", "train.batches_per_step"),
        ("train.gradient_accumulation_steps=1000000000", "train.gradient_accumulation_steps"),
        ("train.steps=1" + "0" * 400, "train.steps"),
        ("parallel.timeout_seconds=1e300", "parallel.timeout_seconds"),
        ("memory.device_gb=1e300", "memory.device_gb"),
        *((f"{key}=a/{'x' * 300}", key) for key in ("model.path", "output_dir", "data.cache_dir", "lora.init_from")),
    ],
    ids=lambda text: text[:30],
)
def test_a_value_past_its_limit_is_refused_by_name(override, key):
    with pytest.raises(UserError, match=f"`{key}`"):
        Recipe.load("wan21-t2v-1.3b-lora", [override])


@pytest.mark.parametrize("line", ["output_dir: {}", "data: {{sources: [{}]}}", "model: {{path: {}}}"])
@pytest.mark.parametrize("path", [r"runs\test", r"D:\new\base", r"D:\_old", r"D:\Pets"])
def test_a_path_that_double_quotes_garble_is_refused_and_single_quotes_keep_it(tmp_path, line, path):
    def load(quoted):
        (tmp_path / "my.yaml").write_text(f"extends: wan21-t2v-1.3b-lora\n{line.format(quoted)}\n")
        return Recipe.load(tmp_path / "my.yaml")

    with pytest.raises(UserError, match="single quotes"):
        load(f'"{path}"')
    assert path in load(f"'{path}'").to_yaml()


def test_a_users_own_keys_are_told_from_a_bundled_recipes(tmp_path):
    (tmp_path / "my.yaml").write_text("extends: wan21-t2v-14b-lora\nlora: {rank: 32}\ntrain: {ema: null}\n")
    recipe = Recipe.load(tmp_path / "my.yaml", ["data.frames=49"]).with_overrides({"optimizer": {"eps": 1e-6}})
    recipe.train.steps = 7
    assert origin_of(recipe).bundled == "wan21-t2v-14b-lora"
    assert own_keys(recipe) == {"lora.rank", "train.ema", "data.frames", "optimizer.eps", "train.steps"}
    assert own_keys(Recipe.model_validate({"extends": "wan21-t2v-14b-lora", "seed": 1})) == {"seed"}
    assert recipe == Recipe.model_validate(recipe.model_dump())
