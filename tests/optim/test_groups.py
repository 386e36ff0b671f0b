"""`optimizer.groups` give each parameter the rate and the decay of the first group that matches it."""

import pytest
import torch
from pydantic import ValidationError

from finetune import UserError
from tests.optim.optimizers import EXPERTS, NAMES, SHAPES, Bench, check, settings_of


def rates(bench, lr):
    """What each parameter moves by under SGD, from a gradient of 1."""
    before = bench.weights()
    for expert in EXPERTS:
        for parameter in bench.state.of(expert).values():
            parameter.grad = torch.ones_like(parameter)
        bench.state.apply(expert, lr)
    return {name: round((before[name] - weight).mean().item(), 4) for name, weight in bench.weights().items()}


def sgd(*groups, lr=1):
    return Bench(settings_of("torch.optim:SGD", lr=lr, weight_decay=0, groups=list(groups)))


@pytest.mark.parametrize(
    ("match", "chosen"),
    [
        ("lora_B", [1, 2, 6, 7]),
        ("*.lora_B.*", [1, 2, 6, 7]),
        ("action_encoder.*", [3, 4, 8, 9]),
        ("action_encoder", [3, 4, 8, 9]),
        ("blocks.[1-9]", [2, 7]),
        (["bias", "lora_A"], [0, 4, 5, 9]),
        ("transformer/*", [0, 1, 2, 3, 4]),
        ("transformer_2/lora_B", [6, 7]),
        ("transformer_2/blocks.0.to_q.lora_A.weight", [5]),
    ],
)
def test_a_pattern_names_parameters_modules_and_experts(match, chosen):
    check(groups=[{"match": match, "lr": 4}])
    found = rates(sgd({"match": match, "lr": 4}), 1)
    assert found == {name: 4 if index in chosen else 1 for index, name in enumerate(NAMES)}


def test_the_first_group_wins_and_the_schedule_scales_all():
    groups = {"match": "blocks.1", "lr": 0}, {"match": "lora_B", "lr": 8}, {"match": "bias", "weight_decay": 0}
    assert list(rates(sgd(*groups, lr=2), 0.5).values()) == [0.5, 2, 0, 0.5, 0.5] * 2


@pytest.mark.parametrize("name", ["adamw", "adamw8bit"])
def test_a_group_trains_as_a_run_with_its_settings_would(name):
    if name == "adamw8bit":
        pytest.importorskip("bitsandbytes")
    schedule, own = {"schedule": "cosine", "warmup_steps": 2}, {"lr": 0.04, "weight_decay": 0.5}
    grouped, inside, outside = (
        Bench(settings_of(name, **schedule, **keys)).train(range(6)).weights()
        for keys in ({"lr": 0.01, "groups": [{"match": "lora_B", **own}]}, own, {"lr": 0.01})
    )
    assert all(weight.equal((inside if "lora_B" in key else outside)[key]) for key, weight in grouped.items())
    assert not any(weight.equal(outside[key]) for key, weight in inside.items())


def test_changed_groups_and_rates_apply_from_the_resume(tmp_path):
    saved = sgd({"match": "lora_A", "lr": 3, "weight_decay": 0.5}).train(range(4)).save(tmp_path)
    resumed = sgd({"match": "lora_B", "lr": 4}, lr=2).restore(saved)
    assert list(rates(resumed, 2).values()) == [2, 4, 4, 2, 2] * 2


@pytest.mark.parametrize("name", ["adamw", "torch.optim:SGD"])
@pytest.mark.parametrize("held", [0, 1])
def test_a_stage_may_hold_nothing_of_a_group_or_nothing_at_all(name, held, tmp_path):
    settings = settings_of(name, groups=[{"match": "lora_B", "lr": 0.1}])
    every = Bench(settings).train(range(2))
    stage = Bench(settings, NAMES[:held]).restore(every.save(tmp_path)).train(range(2, 5))
    expected = every.train(range(2, 5)).weights()
    torch.testing.assert_close(stage.weights(), {key: expected[key] for key in NAMES[:held]}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("matches", "message"),
    [
        (["action_encodr.*"], f"matches no parameter.*nearest names are: transformer/{list(SHAPES)[4]}"),
        ([["lora_A", "lora_b"]], "'lora_b' matches no parameter"),
        (["transformer_3/*"], "matches no parameter"),
        (["blocks.*", "lora_B"], "earlier groups take all that 'lora_B' matches"),
    ],
)
def test_a_group_that_would_be_empty_is_refused(matches, message):
    with pytest.raises(UserError, match=message):
        check(groups=[{"match": match, "lr": 1} for match in matches])


def test_a_group_that_could_have_no_effect_is_refused():
    with pytest.raises(ValidationError, match="changes nothing"):
        settings_of(groups=[{"match": "lora_B"}])
    with pytest.raises(ValidationError, match="set it above 0"):
        settings_of(lr=0, groups=[{"match": "lora_B", "lr": 1}])
