"""`dmd` and `self_forcing`: their gradients, their roles, their sampler, and the engine's guarantees for them."""

import math
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline
from diffusers.schedulers import scheduling_flow_match_euler_discrete as stock_euler
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from examples import distil_miniature
from finetune import Trainer, UserError, load_export
from finetune.config.objective import ObjectiveSettings
from finetune.core.batch import Batch
from finetune.core.objective import Process
from finetune.core.seeding import generator
from finetune.families.parts.schedule import few_step_settings
from finetune.methods import Models, Rng, WorkItem
from finetune.methods.dmd import DMD
from finetune.methods.few_steps import student_levels
from finetune.objectives import build_objective
from finetune.sampling import rollout
from tests.support.exports import run_snippet
from tests.support.ranks import DDP, FSDP2, HSDP, Ranks, run_ranks
from tests.support.runs import FULL, assert_same_reports, assert_same_tensors, metrics, randomize_adapters, wholes
from tests.support.tiny import SHALLOW

pytestmark = pytest.mark.shallow

CAUSAL = {"objective.causal": {"frames": 1, "context": 1}}
SMALL = {"frames": 9, "height": 32, "width": 32}
ONE_BUCKET = {"data.buckets": [SMALL], "train.batches_per_step": 1}
METHODS = ["dmd", "self_forcing"]


@pytest.fixture(scope="module")
def distilling(new_recipe, tiny_model):
    """Three steps for the student, which takes every second update."""

    def recipe(method, *overrides):
        keys = {"method": {"name": method, "student_every": 2, "negative_prompt": "blur"}, "objective.student_steps": 3}
        if method == "self_forcing":
            keys |= CAUSAL | {"method.teacher": str(tiny_model(SHALLOW))}
        return new_recipe(keys, {"train.activation_checkpointing": "full", "train.max_grad_norm": None}, *overrides)

    return recipe


@pytest.fixture(scope="module")
def trained(new_recipe):
    """The export of a LoRA with large weights, and the same merged into a pipeline."""
    with Trainer(new_recipe(ONE_BUCKET)) as trainer:
        randomize_adapters(trainer)
        trainer.step()
        lora = trainer.export()
        return str(lora), str(trainer.export(lora.with_name("merged"), format="merged"))


def weights_by_role(trainer):
    return {role: wholes(state.parameters) for role, state in trainer._live.run.roles.states.items()}


def train(recipe, steps):
    with Trainer(recipe) as trainer:
        return [trainer.step() for _ in range(steps)], weights_by_role(trainer)


# Gaussian data


def velocity(batch, mean, std):
    """The best flow-matching prediction where every element is Gaussian."""
    level = batch.levels[:, None, :, None, None]
    variance = (1 - level) ** 2 * std**2 + level**2
    return (level - (1 - level) * std**2) * (batch.noisy - (1 - level) * mean) / variance - mean


class Gaussians:
    """A one-step student that makes N(mean, std), and a critic that knows it exactly."""

    WITH_PROMPT, WITHOUT, STD = 0.6, 0.2, 0.8

    def __init__(self, turn, mean, std):
        self.turn, self.mean, self.std = turn, mean, std

    def predict(self, role, batch, grad=None):
        if role == "student":
            return batch.noisy - (self.mean + self.std * batch.noisy)
        if role == "critic":
            return velocity(batch, self.mean.detach(), self.std.detach())
        return velocity(batch, self.WITH_PROMPT if batch.conditions["text"].all() else self.WITHOUT, self.STD)


def gaussian_loss(models, level, **keys):
    method = DMD(**keys)
    method.objective, method.levels = build_objective(ObjectiveSettings(), Process()), [1.0]
    method.family, method.prompts, method.texts = SimpleNamespace(causal=None), [""], {"": {"text": torch.zeros(1)}}
    noise = torch.randn(2, 4, 2, 200, 200, generator=generator("gaussians"))
    noise = (noise - noise.mean()) / noise.std()
    blank, mask = torch.zeros_like(noise), torch.ones_like(noise[:, :1])
    stream = {"clean": blank, "noise": noise, "noisy": blank, "target": blank, "mask": mask}
    levels, text = torch.full((2, 2), level), {"text": torch.ones(2, 1)}
    batch = Batch(**stream, levels=levels, given=levels == 0, conditions=text)
    rng = Rng(seed=0, step=5, positions=(0, 1), frame=0)
    item = WorkItem(batch=batch, weights={"video": mask / noise[0].numel()}, rng=rng, bucket=None)
    return method.loss(item, models, rng).per_sample.mean()


@pytest.mark.parametrize(("level", "guidance", "normalize"), [(0.3, 1, False), (0.8, 3, False), (0.5, 2, True)])
def test_on_gaussians_the_students_gradient_is_that_of_the_kl_divergence(level, guidance, normalize):
    mean, std = parameters = torch.tensor(-0.5, requires_grad=True), torch.tensor(1.6, requires_grad=True)
    loss = gaussian_loss(Gaussians("student", mean, std), level, guidance=guidance, normalize=normalize)

    def at_level(mean, std):
        return torch.distributions.Normal((1 - level) * mean, (((1 - level) * std) ** 2 + level**2) ** 0.5)

    # Guidance between two Gaussians of one width is a Gaussian beyond them.
    guided = Gaussians.WITHOUT + guidance * (Gaussians.WITH_PROMPT - Gaussians.WITHOUT)
    student, teacher = at_level(mean, std), at_level(guided, Gaussians.STD)
    weight = (level / (1 - level)) ** 2  # from scores to clean predictions, and from the noised video to the clean one
    if normalize:
        trust = (1 - level) * Gaussians.STD**2 / teacher.variance
        kept = 1 - trust * (1 - level)
        middle, width = (kept * (mean - guided)).item(), math.hypot(kept * std.item(), trust * level)
        folded = width * math.sqrt(2 / math.pi) * math.exp(-((middle / width) ** 2) / 2)
        weight /= folded + middle * math.erf(middle / width / math.sqrt(2))
    expected = torch.autograd.grad(weight * torch.distributions.kl_divergence(student, teacher), parameters)
    assert_close(torch.autograd.grad(loss, parameters), expected, rtol=0.01, atol=0)


def test_on_gaussians_the_critics_loss_is_least_for_the_students_own_distribution():
    mean, std, level = torch.tensor(-0.5), torch.tensor(1.6), 0.4
    least = std**2 / (((1 - level) * std) ** 2 + level**2)
    assert_close(gaussian_loss(Gaussians("critic", mean, std), level), least, rtol=0.01, atol=0)


@pytest.mark.full
def test_the_miniatures_student_is_as_good_in_one_step_and_still_varies(tmp_path):
    teacher, hurried, student = distil_miniature.main(tmp_path).values()
    assert hurried.score < teacher.score - 0.3 and student.score >= teacher.score - 0.1
    assert student.spread > teacher.spread / 3


# The sampler and the export


@given(st.integers(1, 50), st.floats(0.5, 20))
def test_the_stock_scheduler_visits_the_students_levels(steps, shift):
    scheduler = FlowMatchEulerDiscreteScheduler(**few_step_settings(steps, shift))
    scheduler.set_timesteps(steps)
    assert scheduler.sigmas.tolist() == pytest.approx([*student_levels(steps, shift), 0], abs=1e-5)
    assert student_levels(4, 5) == pytest.approx([1, 0.9375, 5 / 6, 0.625])


@pytest.mark.parametrize("format", ["diffusers", pytest.param("merged", marks=pytest.mark.full)])
def test_the_cards_stock_pipeline_makes_the_video_that_generate_makes(distilling, format, monkeypatch):
    trainer = Trainer(distilling("dmd", ONE_BUCKET))
    randomize_adapters(trainer)
    trainer.step()
    ours = trainer.generate("your prompt").frames
    export = trainer.export(format=format)
    assert trainer.pipeline().scheduler.config.stochastic_sampling
    assert (
        abs(load_export(export, trainer.recipe).generate("your prompt", **SMALL).frames - ours.astype(int)).max() <= 1
    )

    first = torch.stack([torch.randn(1, 16, 4, 4, generator=generator(0, at, 0, "rollout")) for at in range(3)], dim=2)
    fresh = (torch.randn(first.shape, generator=generator(0, 0, step, "student")) for step in (1, 2, 3))
    monkeypatch.setattr(WanPipeline, "prepare_latents", lambda *_: first)
    monkeypatch.setattr(stock_euler, "randn_tensor", lambda *_, **__: next(fresh))
    assert abs(run_snippet(export)["frames"] * 255 - ours).max() <= 1
    assert next(fresh, None) is None


def test_self_forcing_trains_on_the_rollout_that_generate_makes(distilling, monkeypatch):
    trainer = Trainer(distilling("self_forcing", ONE_BUCKET, {"objective.causal.forcing": "diffusion"}))
    randomize_adapters(trainer)
    run, seen = trainer._live.run, {}
    roll_out = rollout.roll_out

    def watched(video, *arguments):
        seen["video"], seen["blocks"] = video, list(roll_out(video, *arguments))
        return seen["blocks"]

    monkeypatch.setattr(rollout, "roll_out", watched)
    trainer.generate("")
    batch = replace(
        seen["video"], conditions={k: v[None] for k, v in run.family.restore_text(run.cache.text("")).items()}
    )

    def randn_like(like, purpose):
        _, step, _, _, start = purpose.split()
        return torch.randn(like.shape, generator=generator(0, int(start), int(step), "student"))

    item = SimpleNamespace(batch=batch, filler=False, text_tokens=None, longest=0)
    for turn in ("critic", "student"):
        models = Models(run.roles.models["transformer"], turn, item, run.family, run.forwards)
        video = run.method.generate(item, run.method.levels, models, SimpleNamespace(randn_like=randn_like))
        assert_close(video, torch.cat(seen["blocks"], dim=2), atol=1e-5, rtol=0)
        assert video.requires_grad == (turn == "student")


# Roles


def predictions(trainer):
    """Each role's, on the first update's first batch."""
    run = trainer._live.run
    item = run.prefetcher.next(run.progress)[1][0][0]
    models = Models(run.roles.models["transformer"], "critic", item, run.family, run.forwards)
    return {role: models.predict(role, item.batch, grad=False) for role in ("student", "critic", "teacher")}


def test_the_student_takes_every_fifth_update_and_the_roles_share_one_base(new_recipe):
    with Trainer(new_recipe(ONE_BUCKET, {"method": {"name": "dmd", "critic_lr": 3e-3}})) as trainer:
        turns = [(report.role, report.lr) for report in (trainer.step() for _ in range(5))]
        assert len({one.module for one in trainer._live.run.roles.models["transformer"].values()}) == 1
    assert turns == [*[("critic", 3e-3)] * 4, ("student", 1e-3)]
    assert (trainer.recipe.validation.steps, trainer.recipe.validation.guidance) == (4, 1)


def test_each_role_starts_as_the_model_that_is_named_for_it(distilling, trained):
    lora, merged = trained

    def of(*keys):
        return predictions(Trainer(distilling("self_forcing", ONE_BUCKET, *keys)))

    base, staged = of()["teacher"], of({"lora.init_from": lora, "method.teacher": None})
    tuned = staged["student"]
    assert (tuned - base).abs().max() > 1e-2
    for found, expected in (
        (staged, (tuned, base, base)),
        (of({"method.teacher": lora}), (base, tuned, tuned)),
        (of({"method.teacher": merged, "method.critic": lora}), (base, tuned, tuned)),
        (of(FULL, {"method.critic": merged}), (base, tuned, base)),
    ):
        assert_close(tuple(found.values()), expected, atol=1e-5, rtol=0)


def test_a_resume_refuses_another_teacher(distilling, trained, new_recipe):
    recipe = distilling("dmd", ONE_BUCKET, {"method.teacher": trained[1]})
    train(recipe, 1)
    other = Trainer(new_recipe()).export(format="merged")
    with pytest.raises(UserError, match=r"cannot start as .* its weights differ"):
        Trainer(recipe.with_overrides({"method.teacher": str(other)}))


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("dmd", CAUSAL, "choose `method: self_forcing`"),
        ("dmd", {"objective.chunks": {"frames": 1, "context": 1}}, "Remove `objective.chunks`"),
        ("dmd", {"method.student_every": 1}, "`method.student_every`: input should be greater"),
        ("dmd", {"method.teacher": "./absent"}, "The critic and the teacher cannot start as ./absent"),
        ("self_forcing", {"objective.causal": None}, "Set `objective.causal`"),
        ("self_forcing", {"method.teacher": None}, "a model that is not causal"),
        ("self_forcing", {"method.from_clips": True}, "starts from no clip"),
    ],
)
def test_what_cannot_be_distilled_is_refused(distilling, method, keys, message):
    with pytest.raises(UserError, match=message):
        Trainer(distilling(method, keys))


def test_models_and_teachers_of_another_kind_are_refused(new_recipe, distilling, trained, tiny_model):
    for recipe, message in (
        (new_recipe({"method": "dmd"}, variant="ltx-t2v"), "cannot be distilled"),
        (distilling("dmd", {"method.teacher": str(tiny_model("ltx-t2v"))}), "other latents or conditions"),
        (distilling("dmd", {"method.teacher": trained[0], "lora.rank": 2}), "Set `lora.rank` to at least"),
        (distilling("dmd", {"method.teacher": trained[0], "lora.blocks": "0"}), "Widen `lora.targets`"),
        (distilling("dmd", FULL, {"method.teacher": trained[0]}), "--format merged"),
    ):
        with pytest.raises(UserError, match=message):
            Trainer(recipe)


@pytest.mark.parametrize("keys", [{}, CAUSAL | {"objective.first_frame": 1}])
def test_from_clips_the_student_makes_one_pass_on_the_noised_clip(distilling, tiny_model, keys, monkeypatch):
    seen, predict = [], Models.predict
    monkeypatch.setattr(
        Models, "predict", lambda m, role, batch, **k: seen.append((role, batch)) or predict(m, role, batch, **k)
    )
    own = {"method.from_clips": True, "method.teacher": str(tiny_model(SHALLOW))}
    reports, _ = train(distilling("dmd", ONE_BUCKET, keys, own), 2)
    assert [role for role, _ in seen] == ["student", "critic", "student", "critic", "teacher", "teacher"]
    (_, by_student), (_, scored) = seen[2:4]
    assert by_student.clean.std() > 0.1 and (by_student.causal is not None) == bool(keys) and scored.causal is None
    if keys:
        assert scored.noisy[:, :, 0].equal(by_student.clean[:, :, 0]) and len(scored.levels[0, 1:].unique()) == 1
    assert reports[1].grad_norm > 0


# The engine's guarantees


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("env", "ranks", "keys"),
    [(FSDP2, 2, {}), full(FSDP2, 2, FULL), full(DDP, 2, {}), full(DDP, 2, FULL), full(HSDP, 4, {})],
)
def test_ranks_equal_one_process(distilling, trained, method, env, ranks, keys):
    """Ranks get unlike lengths, and fillers. The teacher is a further adapter, or in full a pipeline."""
    keys = keys | {"method.teacher": trained[bool(keys)]}
    expected, _ = train(distilling(method, keys), 4)
    for reports, _ in run_ranks(train, ranks, distilling(method, keys), 4, env=env):
        assert_same_reports(reports, expected)
    assert all(report.grad_norm > 0 for report in expected)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(("method", "split"), [("dmd", "context"), ("dmd", "tensor"), ("self_forcing", "tensor")])
def test_split_tokens_and_layers_equal_one_process(distilling, method, split):
    keys = FULL if split == "tensor" else {}
    expected, _ = train(distilling(method, keys), 4)
    for reports, _ in run_ranks(train, 2, distilling(method, keys, {f"parallel.{split}": 2}), 4, env=FSDP2):
        assert_same_reports(reports, expected)


def die_after(recipe, step):
    def kill(trainer, report):
        if report.step == step + 1:  # which is not saved yet
            trainer._live.saver.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    Trainer(recipe).fit(callbacks=[kill])


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("step", [1, full(2)])
def test_a_kill_between_the_turns_changes_nothing(distilling, trained, method, step):
    keys = ONE_BUCKET | {
        "train.steps": 4,
        "checkpoint.every": 1,
        "train.deterministic": True,
        "method.teacher": trained[0],
    }
    expected, expected_weights = train(distilling(method, keys), 4)
    recipe = distilling(method, keys)
    with pytest.raises(AssertionError, match=r"exit codes \[-9\]"):
        Ranks(die_after, 1, recipe, step).results()
    reports, weights = train(recipe, 4 - step)
    assert_same_reports(reports, expected[step:], 0)
    assert [line["loss"] for line in metrics(recipe.output_dir)] == [report.loss for report in expected]
    for role, tensors in expected_weights.items():
        assert_same_tensors(weights[role], tensors, 0)


@pytest.mark.parametrize("method", METHODS)
def test_a_video_that_is_not_finite_is_dropped_on_either_turn(distilling, method, monkeypatch):
    prepare = DMD.prepare

    def poisoned(self, item, rng):
        if 0 in rng.positions:
            item.batch.noise[0, 0, -1, 0, 0] = math.inf
        return prepare(self, item, rng)

    monkeypatch.setattr(DMD, "prepare", poisoned)
    reports, weights = train(
        distilling(method, ONE_BUCKET, {"train.batches_per_step": 2, "train.on_nonfinite": "drop"}), 2
    )
    assert [(len(one.dropped), len(one.samples), one.skipped) for one in reports] == [(1, 1, False)] * 2
    assert all(tensor.isfinite().all() for tensors in weights.values() for tensor in tensors.values())


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("method", METHODS)
def test_every_pass_is_compiled(distilling, method, monkeypatch):
    """Graphs are traced as ever, and run without generating code."""
    runs, compile = [], torch.compile

    def backend(graph, inputs):
        return lambda *values: runs.append(torch.is_grad_enabled()) or graph(*values)

    keys = ONE_BUCKET | {"train.activation_checkpointing": "none", "objective.student_steps": 2}
    expected, _ = train(distilling(method, keys), 8)
    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, **_: compile(function, dynamic=dynamic, backend=backend)
    )
    trainer, passes, predict = Trainer(distilling(method, keys, {"train.compile": True})), [], Models.predict
    monkeypatch.setattr(Models, "predict", lambda *given, **options: passes.append(1) or predict(*given, **options))
    runs.clear()
    assert_same_reports([trainer.step() for _ in range(8)], expected)
    assert len(runs) == 2 * len(passes) and not all(runs), "each of the two blocks, with gradients and without"


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_it_trains_and_samples_on_a_gpu(distilling, trained, method):
    trainer = Trainer(distilling(method, ONE_BUCKET, {"train.precision": "bf16", "method.teacher": trained[0]}))
    assert all(trainer.step().grad_norm > 0 for _ in range(2))
    assert trainer.generate("a fox").frames.std() > 0
