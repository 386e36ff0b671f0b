"""What the engine does for a method of one's own: roles, turns, draws, and clear refusals."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, inject_adapter_in_model

from finetune import Method, Trainer, TrainingError, UserError
from finetune.config.method import MethodSettings
from finetune.methods import Loss, Rng, Role
from finetune.methods.registry import build_method
from tests.support.ranks import DDP, FSDP2, config, run_ranks
from tests.support.runs import (
    FULL,
    LORA,
    WELL_CONDITIONED,
    assert_same_reports,
    assert_same_run,
    assert_same_tensors,
    metrics,
    observe,
    wholes,
)

pytestmark = pytest.mark.shallow

HERE = "tests.methods.test_method"
EXPLICIT = {"train.activation_checkpointing": "full", "train.max_grad_norm": None}


class Turns(Method):
    """A critic learns noise of its own making, and every third update a student follows it away from a teacher."""

    roles = (Role("student"), Role("critic", lr=3e-3), Role("teacher", trains=False))

    def turn(self, step):
        return "student" if step % 3 == 0 else "critic"

    def loss(self, item, models, rng):
        batch = item.batch
        if models.turn == "critic":
            target = batch.target + rng.randn_like(batch.target, "jitter")
        else:
            target = 2 * models.predict("critic", batch) - models.predict("teacher", batch)
        errors = (models.predict(models.turn, batch) - target).square()
        for _ in range(torch.randint(2, (), generator=rng.per_step("further passes"))):
            models.predict("student", batch, grad=False)
        return Loss(item.mean(errors) / item.batch.mask.flatten(1).mean(1))  # which is 0 / 0 on a filler


def weights_by_role(trainer):
    states = trainer._live.run.roles.states
    return {role: wholes(state.parameters) for role, state in states.items()}


def train(recipe, steps):
    with Trainer(recipe, method=Turns) as trainer:
        return [trainer.step() for _ in range(steps)], weights_by_role(trainer)


@pytest.mark.parametrize("weights", [LORA, FULL])
def test_each_update_trains_the_role_whose_turn_it_is_at_its_own_rate(new_recipe, weights):
    with Trainer(new_recipe(weights, EXPLICIT), method=Turns()) as trainer:
        start = before = weights_by_role(trainer)
        assert_same_tensors(start["critic"], start["student"], 0)
        for role, lr in (("critic", 3e-3), ("critic", 3e-3), ("student", 1e-3)):
            report, after = trainer.step(), weights_by_role(trainer)
            moved = {one for one in after if any(not after[one][n].equal(before[one][n]) for n in after[one])}
            assert (moved, report.role, report.lr) == ({role}, role, lr)
            before = after
        modules = {one.module for one in trainer._live.run.roles.models["transformer"].values()}
    assert len(modules) == (1 if weights is LORA else 3), "the roles of a LoRA share one base"
    assert [line["role"] for line in metrics(trainer.recipe.output_dir)] == ["critic", "critic", "student"]


def test_a_roles_blocks_are_recomputed_with_its_own_adapter(new_recipe):
    keys = EXPLICIT | {"train.batches_per_step": 1}
    recomputed, kept = (
        train(new_recipe(keys, {"train.activation_checkpointing": mode}), 3) for mode in ("full", "none")
    )
    assert_same_reports(recomputed[0], kept[0], 1e-6)


def train_all(cases):
    results = []
    for launch, recipe in cases:
        with config(launch):
            results.append(train(recipe, 2))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("weights", [LORA, pytest.param(FULL, marks=pytest.mark.full)])
def test_every_role_resumes_on_another_layout_between_turns(new_recipe, weights):
    """Two steps in one process, two under FSDP2 and two under DDP. Each update has a filler on two ranks."""
    expected, expected_weights = train(new_recipe(weights, EXPLICIT), 6)
    recipe = new_recipe(weights, EXPLICIT)
    first, _ = train(recipe, 2)
    (second, _), (third, found_weights) = run_ranks(train_all, 2, [(FSDP2, recipe), (DDP, recipe)])[0]
    assert_same_reports(first + second + third, expected)
    assert found_weights.keys() == expected_weights.keys() == {"student", "critic"}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_resume_is_exact_for_every_role_and_the_export_is_the_first(new_recipe, on_gpu):
    keys = EXPLICIT | {"train.deterministic": True, "train.batches_per_step": 1, "train.ema": 0.5}
    _, expected = train(new_recipe(keys), 5)
    recipe = new_recipe(keys)
    train(recipe, 4)
    _, found = train(recipe, 1)
    for role, tensors in expected.items():
        assert_same_tensors(found[role], tensors, 0)
    with Trainer(recipe, method=Turns) as trainer:
        stage_two = new_recipe({"lora.init_from": str(trainer.export())})
    assert_same_tensors(weights_by_role(Trainer(stage_two))["student"], expected["student"], 1e-6)


class Chained(Method):
    """The gradient of its second pass flows on through the first, to other tokens. On a filler its input is 0 / 0."""

    def loss(self, item, models, rng):
        batch = item.batch
        noisy = batch.noisy + batch.clean / batch.clean.flatten(1).std(1)[:, None, None, None, None]
        first = models.predict("student", replace(batch, noisy=noisy))
        second = models.predict("student", replace(batch, noisy=first.flip(2, 3)))
        return Loss(item.mean((second - batch.target).square()))


def observe_chained(recipes):
    return [observe(recipe, 1, method=Chained) for recipe in recipes]


@pytest.mark.slow
def test_chained_passes_have_one_processs_gradient_with_fillers_and_with_shared_tokens(new_recipe):
    recipes = [new_recipe(EXPLICIT, WELL_CONDITIONED, {"parallel.context": size}) for size in (1, 2)]
    ranks = run_ranks(observe_chained, 2, recipes, env=FSDP2)
    (expected,) = observe_chained([new_recipe(EXPLICIT, WELL_CONDITIONED)])
    for results in zip(*ranks, strict=True):
        assert_same_run(results, expected)


def test_a_role_that_never_trains_stops_the_run_though_the_others_do(new_recipe):
    class Broken(Turns):
        def loss(self, item, models, rng):
            loss = Method.loss(self, item, models, rng).per_sample
            return Loss(loss * math.nan if models.turn == "student" else loss)

    trainer = Trainer(new_recipe({"train.max_skips": 2, "train.batches_per_step": 1}), method=Broken)
    with pytest.raises(TrainingError, match="2 updates of student in a row were not finite"):
        trainer.fit()
    assert trainer.completed_steps == 6


def test_every_role_still_trains_after_a_pipeline_has_switched_the_lora_off_and_on(new_recipe):
    trainer = Trainer(new_recipe({"train.batches_per_step": 1}), method=Turns)
    pipeline = trainer.pipeline()
    pipeline.disable_lora()
    pipeline.enable_lora()
    assert trainer.step().grad_norm > 0


def with_loss(function, **members):
    return type("Mine", (Method,), {"loss": lambda self, item, models, rng: function(item, models), **members})


def test_adapters_can_be_left_out_of_a_pass(new_recipe):
    seen = []

    def loss(item, models):
        ours = models.predict("student", item.batch)
        seen.append((ours.detach(), models.predict("student", item.batch, adapters=False)))
        return Loss(item.mean((ours - item.batch.target).square()))

    keys = EXPLICIT | {"train.batches_per_step": 1}
    with Trainer(new_recipe(keys), method=with_loss(loss)) as trainer:
        found = [trainer.step() for _ in range(2)]
    with Trainer(new_recipe(keys)) as trainer:
        assert_same_reports(found, [trainer.step() for _ in range(2)], 0)
    (fresh, base), (trained, still_base) = seen
    assert fresh.equal(base) and not trained.equal(still_base) and not base.requires_grad


@pytest.mark.parametrize("place", ["prepare", "loss"])
def test_text_that_a_method_puts_in_is_read_to_its_end(new_recipe, place):
    """The fast path drops the padding behind the item's own caption, which is no padding in another text."""

    def longer(item):
        embeds = item.batch.conditions["prompt_embeds"]
        noise = torch.randn(embeds.shape, generator=torch.Generator().manual_seed(0)).to(embeds)
        item.batch.conditions["prompt_embeds"] = embeds = None  # so that the new tensor may get the old one's address
        item.batch.conditions["prompt_embeds"] = noise.clone()
        return item

    class Swaps(Method):
        def prepare(self, item, rng):
            return longer(item) if place == "prepare" else item

        def loss(self, item, models, rng):
            return super().loss(longer(item) if place == "loss" else item, models, rng)

    keys = FULL | {"train.batches_per_step": 1}
    fast, stock = (Trainer(new_recipe(keys, {"train.tuning": on}), method=Swaps).step() for on in (True, False))
    assert_same_reports([fast], [stock], 1e-5)


def squared(item, models, **options):
    return item.mean((models.predict("student", item.batch, **options) - item.batch.target).square())


TEACHER = (Role("student"), Role("teacher", trains=False))


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        (with_loss(squared), {}, r"must return `finetune.methods.Loss"),
        (with_loss(lambda *a: Loss(squared(*a).mean())), {}, "one value for each sample"),
        (with_loss(lambda *a: Loss(squared(*a, grad=False))), {}, "depends on no prediction"),
        (with_loss(lambda *a: Loss(squared(*a, adapters=False))), FULL, "`adapters=False` needs a LoRA"),
        (with_loss(lambda i, m: m.predict("critic", i.batch)), {}, "its `roles` are: student"),
        (with_loss(lambda i, m: m.predict("teacher", i.batch, grad=True), roles=TEACHER), {}, "through 'teacher'"),
        (with_loss(squared, roles=TEACHER, turn=lambda *_: "teacher"), {}, "It must be student"),
        (with_loss(squared, prepare=lambda *_: None), {}, "must return the work item"),
        (with_loss(squared, roles=TEACHER[::-1]), {}, "begin with a frozen one"),
        (with_loss(squared, roles=(Role("a"), Role("a"))), {}, "a name of its own"),
        (with_loss(squared, roles=("student",)), {}, "must be a tuple of"),
        (Turns, {"objective.loss": "operator:sub"}, "a loss of its own"),
        (Turns, {"method": f"{HERE}:Turns"}, r"Both `method.name` and Trainer\(method"),
    ],
)
def test_mistakes_in_a_method_are_explained(new_recipe, method, keys, message):
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(keys), method=method).step()


def test_roles_and_experts_cannot_both_take_turns(new_recipe):
    with pytest.raises(UserError, match=r"`model\.experts: high`"):
        Trainer(new_recipe(variant="wan22-a14b-t2v"), method=Turns)


def test_another_method_cannot_continue_a_run(new_recipe):
    recipe = new_recipe()
    with Trainer(recipe) as trainer:
        trainer.step()
    with pytest.raises(UserError, match="a run of the method finetune, which Turns cannot continue"):
        Trainer(recipe, method=Turns)
    assert Trainer(recipe).completed_steps == 1


@dataclass
class Annotated(Method):
    beta: float
    label: str = "none"


class Unannotated(Method):
    def __init__(self, beta=1.0):
        self.beta = beta


def built(name, **keys):
    return build_method(MethodSettings(name=name, **keys))


def test_a_methods_own_keys_reach_its_constructor_as_what_they_spell():
    assert built(f"{HERE}:Annotated", beta="5e2", label="007") == Annotated(500.0, "007")
    assert built(f"{HERE}:Unannotated", beta="1e-4").beta == 1e-4
    assert type(built("finetune")) is Method


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("dpo", {}, "Choose finetune, dmd, self_forcing, or your own"),
        ("math:pi", {}, "not a subclass of finetune.Method"),
        ("finetune", {"beta": 1}, "`method.beta` is unknown"),
        (f"{HERE}:Annotated", {}, "`method.beta`: missing"),
        (f"{HERE}:Annotated", {"beta": "high"}, "`method.beta`: input should be a valid number"),
        (f"{HERE}:Unannotated", {"betta": 1}, "`method.betta`: unexpected"),
    ],
)
def test_a_method_that_cannot_be_built_names_the_key(name, keys, message):
    with pytest.raises(UserError, match=message):
        built(name, **keys)


def test_a_samples_draws_do_not_depend_on_its_micro_batch():
    def draw(purpose="a", **changes):
        rng = Rng(**{"seed": 0, "step": 1, "positions": (3,), "frame": 0} | changes)
        return rng.randn_like(torch.empty(len(rng.positions), 4096), purpose)

    assert draw(positions=(2, 3))[1].equal(draw()[0])
    for other in (draw("b"), draw(seed=1), draw(step=2), draw(positions=(4,)), draw(frame=1)):
        assert (other * draw()).mean().abs() < 4 / math.sqrt(4096)


def test_the_guides_method_trains_from_its_recipe_keys(new_recipe, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/methods.md").read_text(encoding="utf-8")
    code, keys = (re.search(rf"```{kind}\n(.*?)```", guide, re.DOTALL)[1] for kind in ("python", "yaml"))
    (tmp_path / "my_method.py").write_text(code, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    with Trainer(new_recipe({"method": yaml.safe_load(keys)["method"], "train.batches_per_step": 1})) as trainer:
        first, second = trainer.step(), trainer.step()
        assert trainer._live.run.method.strength == 0.5
    assert first.values == {"drift": 0} and second.values["drift"] > 0


def test_pefts_own_switch_of_adapters_still_changes_what_trains():
    """When this fails, `workarounds.choose_adapter` can go."""
    model = inject_adapter_in_model(LoraConfig(target_modules=["0"]), torch.nn.Sequential(torch.nn.Linear(2, 2)))
    model[0].enable_adapters(False)
    assert not model[0].lora_A["default"].weight.requires_grad
