"""8-bit AdamW follows AdamW in a quarter of the memory, and its state is the same in every layout."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from benchmarks.peak import tensor_memory
from finetune import Trainer, UserError
from finetune.core.seeding import generator
from finetune.optim.adamw8bit import AdamW8bit
from finetune.parallel.storage import StoredTensors
from tests.support.ranks import DDP, FSDP2, HSDP, config, run_ranks
from tests.support.runs import FULL, assert_same_tensors, metrics, weights_of

EIGHT = {"optimizer.name": "adamw8bit", "lora.rank": 32}
SETTINGS = {"lr": 1e-3, "weight_decay": 0.5, "betas": (0.8, 0.99), "eps": 1e-8}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def descend(optimizer, steps):
    """The same gradients for any optimizer and layout. The first are zero, as those of a new adapter's A are."""
    for step in range(steps):
        for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
            gradient = (torch.randn(parameter.shape, generator=generator(step, index)) + 0.3) * bool(step)
            parameter.grad = split_like(parameter, gradient.to(parameter.device))
        optimizer.step()


def split_like(parameter, tensor):
    if not isinstance(parameter, DTensor):
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


def start(shape):
    return 0.1 * torch.randn(shape, generator=generator("start"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shape", "tolerance"), [((8, 512), 0.03), ((30, 33), 0.03), ((700,), 1e-3), ((4, 5), 1e-3)])
def test_it_moves_weights_as_adamw_does(shape, tolerance, device):
    ours, theirs = (nn.Parameter(start(shape).to(device)) for _ in range(2))
    descend(AdamW8bit([ours], **SETTINGS), 50)
    descend(torch.optim.AdamW([theirs], **SETTINGS), 50)
    assert (ours - theirs).norm() < tolerance * (theirs - start(shape).to(device)).norm()


@pytest.mark.parametrize("device", DEVICES)
def test_its_state_takes_about_two_bytes_a_parameter(device):
    parameters = [nn.Parameter(start(shape).to(device)) for shape in [(32, 1536), (1536, 32)] * 8]
    AdamW8bit(parameters[:1], **SETTINGS)  # imports the library
    with tensor_memory(device) as usage:
        optimizer = AdamW8bit(parameters, **SETTINGS)
        descend(optimizer, 2)
        optimizer.zero_grad()
    assert 2 < usage.left / sum(map(torch.numel, parameters)) < 2.1


def train(recipe, until=None, environment=DDP):
    with config(environment), Trainer(recipe) as trainer:
        trainer.fit(until)
        return weights_of(trainer)


def stored(recipe, step):
    return StoredTensors(recipe.output_dir / f"checkpoints/step-{step:06d}")


def test_two_experts_with_an_average_resume_exactly_and_export(new_recipe):
    keys = EIGHT | {"train.ema": 0.5, "train.batches_per_step": 1, "model.high_noise_share": 0.5, "lora.rank": 8}
    keys |= {"lora.targets": ["attn1.to_v"]}
    straight, stopped = (new_recipe(keys, variant="wan22-a14b-t2v") for _ in range(2))
    train(straight)
    train(stopped, until=4)
    train(stopped)

    found, expected = dict(stored(stopped, 10)), dict(stored(straight, 10))
    assert found.keys() == expected.keys() and all(value.equal(expected[name]) for name, value in found.items())
    assert {value.dtype for name, value in found.items() if name.startswith("exp_avg_sq/")} == {torch.uint8}
    steps = {name.split("/")[1]: int(value) for name, value in found.items() if name.startswith("step/")}
    assert len(steps) == 2 and sum(steps.values()) == 10 and all(steps.values()), "each expert counts its own"
    with Trainer(stopped) as trainer:
        files = list(trainer.export(ema=True).rglob("*.safetensors"))
    assert len(files) == 2 and all(value.any() for file in files for value in load_file(file).values())


def test_a_run_ends_near_adamw_s_and_cannot_change_to_it(new_recipe):
    keys = FULL | {"train.steps": 4, "train.batches_per_step": 1}
    eight, plain = new_recipe(keys, {"optimizer.name": "adamw8bit"}), new_recipe(keys)
    with Trainer(plain) as trainer:
        before = flat(weights_of(trainer))
    found, expected = flat(train(eight)), flat(train(plain))
    assert 0 < (found - expected).norm() < 0.1 * (expected - before).norm()
    with pytest.raises(UserError, match=r"`optimizer\.name` was"):
        Trainer(eight.with_overrides({"optimizer.name": "adamw"}))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def test_a_missing_library_is_named_before_caching(new_recipe, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r"needs bitsandbytes.*pip install bitsandbytes"):
        Trainer(new_recipe(EIGHT, {"data.cache_dir": tmp_path}))
    assert not list(tmp_path.rglob("*.safetensors"))


# shape, the dimension that is cut, and whether two ranks then share the moments
SPLITS = [
    ((8, 512), 0, True),
    ((5, 256), 0, True),
    ((1, 256), 0, True),
    ((8, 512), 1, True),
    ((64, 32), 0, True),
    ((16, 8, 1, 2, 2), 0, True),
    ((701,), 0, True),
    ((8, 256), 1, False),
    ((64, 32), 1, False),
    ((24, 32), 0, False),
    ((33, 48), 0, False),
]


def step_shards(folder):
    """Save the state after some steps, and say which moments were sharded."""
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (1, 2))
    parameters = [nn.Parameter(distribute_tensor(start(s), mesh, [Replicate(), Shard(dim)])) for s, dim, _ in SPLITS]
    descend(optimizer := AdamW8bit(parameters, **SETTINGS), 4)
    dcp.save(named_state(optimizer), checkpoint_id=folder)
    return [isinstance(optimizer.state[parameter]["exp_avg"], DTensor) for parameter in parameters]


def named_state(optimizer):
    states = enumerate(state | {"weights": parameter.detach()} for parameter, state in optimizer.state.items())
    return {f"{kind}/{index}": value for index, state in states for kind, value in state.items()}


@pytest.mark.slow
def test_shards_of_any_shape_save_the_state_of_one_process(tmp_path):
    sharded, _ = run_ranks(step_shards, 2, tmp_path)
    descend(optimizer := AdamW8bit([nn.Parameter(start(shape)) for shape, *_ in SPLITS], **SETTINGS), 4)
    torch.testing.assert_close(dict(StoredTensors(tmp_path)), named_state(optimizer), rtol=1e-6, atol=1e-8)
    assert sharded == [shared for *_, shared in SPLITS]


def train_in_turn(legs):
    return [train(*leg) for leg in legs]


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_moves_between_layouts(new_recipe, method):
    keys = EIGHT | {"train.steps": 6, "train.batches_per_step": 2}
    trained = {"lora.targets": ["attn1.to_v", "ffn.net.2"]}
    if method == "full":
        keys, trained = keys | FULL, {"model.trainable": ["blocks.3"]}
        del keys["lora.rank"]
    straight, moved = new_recipe(keys, trained), new_recipe(keys, trained)
    expected = train(straight)
    staged, divided, offloaded = (
        moved.with_overrides({f"parallel.{name}": value})
        for name, value in [("pipeline", 2), ("context" if method == "lora" else "tensor", 2), ("cpu_offload", True)]
    )
    legs = [(moved, 1, DDP), (offloaded, 2, FSDP2), (staged, 3, FSDP2), (divided, 4, FSDP2), (moved, 5, FSDP2)]
    if method == "lora":
        run_ranks(train_in_turn, 2, legs)
    else:
        run_ranks(train_in_turn, 2, legs[:3])
        run_ranks(train_in_turn, 4, [legs[3], (moved, 5, HSDP)])
    found = train(moved)

    losses = [[line["loss"] for line in metrics(recipe.output_dir)] for recipe in (moved, straight)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert_same_tensors(found, expected, 1e-3)
