"""Keys that the schema does not name one by one: a method's, an optimizer's, and the entries of `data.inputs`."""

import pytest

from finetune import Recipe
from finetune.config.changes import changed_keys, check_changes, keep_defaults, on_resume
from finetune.config.recipe import own_keys

DPO = {"name": "my:Dpo", "beta": "500"}


@pytest.fixture
def load(tmp_path):
    """Loads a recipe that extends one with a method and an input."""
    (tmp_path / "base.yaml").write_text(
        "extends: wan21-t2v-1.3b-lora\nmethod: {name: 'my:Dpo', beta: 500}\ndata: {inputs: {rejected: aligned}}\n"
    )

    def load(text="", overrides=()):
        (tmp_path / "my.yaml").write_text(f"extends: base.yaml\n{text}")
        return Recipe.load(tmp_path / "my.yaml", overrides)

    return load


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("", [], DPO),
        ("method: {warm: 2}", [], DPO | {"warm": "2"}),
        ("method: my:Dpo", [], DPO),
        ("method: my:Other", [], {"name": "my:Other"}),
        ("method: {name: 'my:Other', warm: 2}", [], {"name": "my:Other", "warm": "2"}),
        ("method: my:Other", ["method.warm=2"], {"name": "my:Other", "warm": "2"}),
        ("", ["method.beta=100"], DPO | {"beta": "100"}),
        ("", ["method.beta=null"], DPO | {"beta": None}),
        ("", ["method=my:Dpo"], DPO),
        ("", ["method=finetune"], {"name": "finetune"}),
        ("", ["method.warm=2", "method.name=my:Other"], {"name": "my:Other", "warm": "2"}),
    ],
)
def test_a_methods_keys_are_inherited_until_its_name_changes(load, text, overrides, expected):
    assert load(text, overrides).method.model_dump() == expected
    assert load(text).with_overrides(overrides).method.model_dump() == expected


def test_free_keys_survive_defaults_assignment_and_storage(load, tmp_path):
    recipe = load(overrides=["data.inputs.control=free", "method.scales=[1, 2]"])
    recipe.method.label = "007"
    recipe = recipe.with_defaults({"method": {"beta": 1, "warm": "2"}, "data": {"inputs": {"control": "aligned"}}})
    assert recipe.method.model_extra == {"beta": "500", "warm": "2", "scales": ["1", "2"], "label": "007"}
    assert recipe.data.inputs == {"rejected": "aligned", "control": "free"}
    assert own_keys(recipe) >= {"method.name", "method.beta", "method.label", "data.inputs.control"}
    (tmp_path / "stored.yaml").write_text(recipe.to_yaml())
    assert Recipe.load(tmp_path / "stored.yaml").model_dump() == recipe.model_dump()


def test_defaults_for_another_method_are_not_taken(load):
    assert load().with_defaults({"method": {"name": "dmd", "critic_steps": 5}}).method.model_dump() == DPO


def test_a_changed_key_is_noticed_and_another_spelling_is_no_change(load, tmp_path):
    recipe = load(overrides={"method.beta": 1e-5, "method.on": True, "method.pair": (1, 2)})
    (tmp_path / "stored.yaml").write_text(recipe.to_yaml())
    stored = Recipe.load(tmp_path / "stored.yaml")
    assert changed_keys(stored, recipe) == {}
    assert on_resume("method.beta") == on_resume("data.inputs.rejected") == "noticed"
    (notice,) = check_changes(stored, recipe.with_overrides({"method.beta": 2}))
    assert notice.startswith("`method.beta` was") and notice.endswith("is now 2")


@pytest.mark.parametrize(
    "new_defaults",
    [["method.warm=2", "data.inputs.control=free"], ["method={name: 'my:Other', warm: 2, beta: 500}"]],
    ids=["more-keys", "another-method"],
)
def test_a_run_takes_no_keys_from_a_new_default(load, new_defaults):
    stored = load()
    assert keep_defaults(stored, load(overrides=new_defaults), lambda key: True) == stored


def test_who_chooses_another_method_leaves_the_stored_ones_keys_behind(load):
    kept = keep_defaults(load(), load("method: my:Other"), lambda key: key != "method.name")
    assert kept.method.model_dump() == {"name": "my:Other"}


def test_an_optimizers_arguments_go_with_its_name_and_its_groups_stay(load):
    prodigy = load("optimizer: {name: prodigy, args: {d_coef: 2}, groups: [{match: lora_B, lr: 2}]}")
    changed = prodigy.with_overrides(["optimizer.args.slice_p=11", "optimizer.groups.0.weight_decay=0"])
    assert changed.optimizer.args == {"d_coef": 2, "slice_p": 11}
    adamw = changed.with_overrides(["optimizer.name=adamw"]).with_defaults({"optimizer": {"groups": []}})
    assert adamw.optimizer.args == {}
    assert adamw.model_dump()["optimizer"]["groups"] == [{"match": "lora_B", "lr": 2, "weight_decay": 0}]
    assert "optimizer.groups" in own_keys(adamw)
    assert changed_keys(prodigy, adamw).keys() == {"optimizer.name", "optimizer.args.d_coef", "optimizer.groups"}
