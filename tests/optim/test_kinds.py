"""Every kind steps as its own class does and resumes exactly, or is refused before any weights load."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml
from torch.distributed.device_mesh import init_device_mesh

from finetune import Recipe, UserError
from finetune.optim.kinds import ELEMENTWISE, check_optimizer, default_lr, state_bytes
from finetune.parallel.layout import Layout
from finetune.parallel.storage import StoredTensors
from tests.optim import optimizers as own
from tests.optim.optimizers import EXPERTS, NAMES, Bench, check, settings_of
from tests.support.ranks import run_ranks
from tests.support.runs import whole

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NEEDS_8BIT = pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="needs bitsandbytes")
SHARDED = Layout(fsdp=True, shards=2)
DECAYS = [{"match": "lora_B", "weight_decay": 0.3}]
RATES = [{"match": "lora_B", "lr": 0.04}]
CASES = {
    "adamw": settings_of(lr=0.01, groups=RATES),
    "adamw8bit": pytest.param(settings_of("adamw8bit", lr=0.01, groups=RATES), marks=NEEDS_8BIT),
    "prodigy": settings_of("prodigy", groups=DECAYS, warmup_steps=2, args={"d0": 1e-4, "use_bias_correction": True}),
    "sgd": settings_of("torch.optim:SGD", lr=0.01, groups=RATES, args={"momentum": 0.9, "dampening": 0.5}),
    "adafactor": settings_of("torch.optim:Adafactor", lr=0.01, groups=RATES, args={"eps": [None, 1e-2]}),
    "own": settings_of(own.Hoarder, lr=0.01, groups=RATES),
}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_a_resume_is_exact_before_and_after_each_expert_has_trained(settings, device, tmp_path):
    check(**settings.model_dump())
    options = {"ema": 0.5, "prefix": "roles/critic/", "device": device}
    straight, bench = Bench(settings, **options).train(range(9)), Bench(settings, **options)
    for index, steps in enumerate([range(0), range(3), range(3, 6)]):
        bench = Bench(settings, **options).restore(bench.train(steps).save(tmp_path / str(index)))
    tensors = bench.train(range(6, 9)).state.tensors()
    assert_equal(tensors, straight.state.tensors())
    assert all(name.startswith("roles/critic/") for name in tensors)


def test_adamw_s_checkpoint_holds_what_it_always_has():
    kinds = ("weights", "step", "exp_avg", "exp_avg_sq")
    assert Bench(CASES["adamw"]).state.tensors().keys() == {f"{kind}/{name}" for kind in kinds for name in NAMES}


def test_a_role_may_gain_an_average_when_it_resumes(tmp_path):
    trained = Bench(settings_of(), prefix="roles/critic/").train(range(2))
    resumed = Bench(settings_of(), ema=0.5, prefix="roles/critic/").restore(trained.save(tmp_path))
    assert_equal(resumed.state.ema, trained.weights())


def test_each_expert_s_prodigy_is_the_package_s_own_and_shows_its_estimate():
    from prodigyopt import Prodigy

    bench = Bench(settings_of("prodigy", lr=0.5, betas=(0.8, 0.99), args={"d_coef": 2}))
    copies = {name: weight.requires_grad_() for name, weight in bench.weights().items()}
    options = {"lr": 0.5, "betas": (0.8, 0.99), "weight_decay": 0.01, "d_coef": 2}
    plain = {expert: Prodigy([copies[name] for name in bench.state.of(expert)], **options) for expert in EXPERTS}
    for expert in EXPERTS * 8 + EXPERTS[:1] * 4:
        for name, parameter in bench.state.of(expert).items():
            parameter.grad, copies[name].grad = parameter.detach() - 1, copies[name].detach() - 1
        figures = bench.state.apply(expert, 0.5)
        plain[expert].step()
    assert_equal(bench.weights(), copies)
    first, second = (plain[expert].param_groups[0]["d"] for expert in EXPERTS)
    assert figures == {"prodigy_d": first, "effective_lr": first / 2} and first > second > 1e-6


def test_prodigy_keeps_its_estimate_when_its_groups_change(tmp_path):
    """The new groups say the same as none, so the run must go on as if nothing had changed."""
    straight = Bench(settings_of("prodigy")).train(range(8))
    regrouped = Bench(settings_of("prodigy", groups=[{"match": "lora_B", "weight_decay": 0.01}]))
    regrouped.restore(straight.save(tmp_path)).train(range(8, 12))
    assert regrouped.figures == pytest.approx(straight.train(range(8, 12)).figures, rel=1e-9)
    assert regrouped.figures["prodigy_d"] > 1e-5


@pytest.mark.parametrize(
    ("name", "args", "rate", "size"),
    [
        ("adamw", {}, 1e-5, 8),
        ("prodigy", {}, 1, 16),
        ("prodigyopt:Prodigy", {"slice_p": 8}, 1, 9),
        ("torch.optim:SGD", {}, 1e-5, 0),
        ("torch.optim:SGD", {"momentum": 0.9}, 1e-5, 4),
        ("torch.optim:Adadelta", {}, 1, 8),
    ],
)
def test_default_rates_and_sizes(name, args, rate, size):
    settings = settings_of(name, args=args)
    assert state_bytes(settings) == size
    assert default_lr(settings.model_copy(update={"lr": None}), lora=False) == rate


def test_arguments_are_read_as_typed_and_survive_the_stored_recipe(tmp_path):
    typed = "{a: 1e-6, b: 2, c: false, d: [null, 0.5], e: match_rms_adamw}"
    (tmp_path / "my.yaml").write_text(f"output_dir: out\nmodel: {{path: m}}\noptimizer: {{args: {typed}}}")
    recipe = Recipe.load(tmp_path / "my.yaml", ["optimizer.args.f=True"])
    expected = {"a": 1e-6, "b": 2, "c": False, "d": [None, 0.5], "e": "match_rms_adamw", "f": True}
    (tmp_path / "stored.yaml").write_text(recipe.to_yaml())
    assert repr(recipe.optimizer.args) == repr(Recipe.load(tmp_path / "stored.yaml").optimizer.args) == repr(expected)
    with pytest.raises(UserError, match=r"`optimizer\.args`: `a: inf` cannot be kept"):
        recipe.with_overrides(["optimizer.args.a=inf"])


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("prodgy", {}, "Did you mean `prodigy`"),
        ("adafactor", {}, "Did you mean `torch.optim:Adafactor`"),
        ("torch.nn:Linear", {}, "not a subclass of torch.optim.Optimizer"),
        ("torch.optim:Sgd", {}, "has no `Sgd`"),
        ("adamw", {"args": {"amsgrad": True}}, "not an argument of adamw"),
        ("prodigy", {"lr": 1e-2}, "a rate for AdamW.*`optimizer.lr: 1`"),
        ("prodigy", {"groups": RATES}, "can set only `weight_decay`"),
        ("prodigy", {"args": {"dcoef": 2}}, r"Did you mean `d_coef`\?"),
        ("prodigy", {"args": {"d_coef": "two"}}, "Write a number"),
        ("prodigy", {"args": {"decouple": "no"}}, "Write true or false"),
        ("prodigy", {"args": {"d0": -1}}, "Invalid d0"),
        ("prodigy", {"args": {"eps": 1e-6}}, "Set `optimizer.eps` instead"),
        ("prodigy", {"args": {"fsdp_in_use": True}}, "Remove it"),
        ("torch.optim:SGD", {"betas": (0.5, 0.9)}, "would ignore `optimizer.betas`. Remove"),
        ("torch.optim:SGD", {"args": {"nesterov": True}}, "Nesterov momentum requires"),
        ("torch.optim:Adafactor", {"eps": 1e-6}, "would ignore `optimizer.eps`.*`optimizer.args.eps`"),
        ("torch.optim:LBFGS", {}, "needs a closure"),
        ("torch.optim:SparseAdam", {}, "dense gradients"),
        ("torch.optim:Muon", {}, "2D"),
        (own.Sign, {"weight_decay": 0.1}, "would ignore `optimizer.weight_decay`"),
        (own.Sign, {"groups": DECAYS}, "has no weight decay"),
        (own.Wrapper, {"args": {"momentun": 0.9}}, r"Did you mean `momentum`\?"),
        (own.ScheduleFree, {}, "as schedule-free optimizers do"),
        (own.Forgetful, {}, "state that no checkpoint would hold"),
        (own.Pickled, {}, "`state.seen` is a set"),
        (own.Noisy, {}, "replicas would drift apart"),
        (own.Deaf, {"warmup_steps": 5}, "does not read its groups' `lr`"),
        ("prodigy", {"layout": SHARDED}, "FSDP2 on 2 processes.*sums over all parameters.*ddp.yaml"),
        ("prodigy", {"layout": Layout(fsdp=True, pipeline=2)}, "pipeline 2.*sums over all parameters"),
        ("torch.optim:Adafactor", {"layout": SHARDED}, "not known to treat each number on its own"),
        (own.Wrapper, {"layout": SHARDED}, "`elementwise = True`"),
        (own.Normalised, {"layout": SHARDED}, "other steps on two halves"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(name, keys, message):
    with pytest.raises(UserError, match=message):
        check(name, **keys)


def test_what_can_work_passes_in_silence_and_draws_no_random_number(capsys, caplog):
    before = torch.get_rng_state()
    check("prodigy", Layout(replicas=2))
    check(own.Declared, SHARDED, weight_decay=0)
    check(own.Deaf)
    check(own.Wrapper, weight_decay=0.1, args={"momentum": 0.9})
    check(**settings_of("torch.optim:SGD").model_dump())  # a stored recipe, which spells out `betas` and `eps`
    assert torch.get_rng_state().equal(before) and not capsys.readouterr().out and not caplog.text


def test_defaults_that_an_outside_class_does_not_expect_are_noticed(caplog):
    check("torch.optim:Adadelta", lr=1e-4)
    assert "`optimizer.weight_decay` of 0.01, not its own of 0" in caplog.text
    assert "expects a rate near 1" in caplog.text


def test_the_guide_s_recipes_and_class_work(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/optimizers.md").read_text(encoding="utf-8")
    fragments = [yaml.safe_load(text)["optimizer"] for text in re.findall(r"```yaml\n(.*?)```", guide, re.DOTALL)]
    assert len(fragments) > 5
    for keys in fragments:
        check_optimizer(settings_of(**keys), Layout(), [*NAMES, "transformer/norm_out.weight"])
    (tmp_path / "my_optimizer.py").write_text(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[0])
    monkeypatch.syspath_prepend(tmp_path)
    check("my_optimizer:SignMomentum", SHARDED, args={"momentum": 0.8})


def test_a_missing_package_is_named_and_a_finished_run_needs_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "prodigyopt", None)
    with pytest.raises(UserError, match="pip install prodigyopt"):
        check("prodigy")
    assert default_lr(settings_of("gone.module:Class", lr=0.5), lora=True) == 0.5


def elementwise_settings():
    for kind in ELEMENTWISE:
        args = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        yield settings_of(f"torch.optim:{kind.__name__}", lr=0.01, groups=RATES, args=args)


def resume_on_shards(folder):
    dist.init_process_group("gloo")
    mesh, weights = init_device_mesh("cpu", (2,)), []
    for index, settings in enumerate(elementwise_settings()):
        bench = Bench(settings, NAMES[:2], mesh=mesh).restore(folder / str(index)).train(range(2, 5))
        weights.append({name: whole(weight) for name, weight in bench.weights().items()})
    return weights


@pytest.mark.slow
def test_torch_s_elementwise_optimizers_go_on_from_one_process_on_shards(tmp_path):
    expected = []
    for index, settings in enumerate(elementwise_settings()):
        check(**settings.model_dump(), layout=SHARDED)
        bench = Bench(settings, NAMES[:2]).train(range(2))
        assert len(StoredTensors(bench.save(tmp_path / str(index)))) > 5, "there is state to resume"
        expected.append(bench.train(range(2, 5)).weights())
    torch.testing.assert_close(run_ranks(resume_on_shards, 2, tmp_path)[0], expected)
