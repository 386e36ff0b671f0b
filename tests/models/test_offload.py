"""Offloading moves activations, and nothing else, and changes no bit of a gradient."""

import gc
from functools import partial
from weakref import WeakSet

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file
from torch import nn

from benchmarks.peak import tensor_memory
from finetune import Trainer
from finetune.models import host_pool
from finetune.models.host_pool import Host
from finetune.models.offload import offload_activations
from finetune.models.recompute import recomputed
from finetune.parallel.shards import local
from tests.support.ranks import DDP, FSDP2, HSDP, config, run_ranks
from tests.support.runs import FULL, LORA, observe, weights_of
from tests.support.tiny import SHALLOW

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
MODES = ["none", "attention", "full"]
OFFLOAD = {"memory.offload_activations": True}
WIDTH = 64


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """Storages then span pages, and share them, as a real model's do."""
    monkeypatch.setattr(host_pool, "_PAGE", 1 << 14)
    Host._hosts.clear()


def record_copies(patch=setattr):
    """A list that gains `(to_host, bytes)` for each copy. Copying a layer's weight is an error."""
    copies, weights, copy, linear = [], WeakSet(), Host.copy, nn.functional.linear

    def watched(input, weight, bias=None):
        if not torch.compiler.is_compiling():
            weights.add(local(weight).untyped_storage())
        return linear(input, weight, bias)

    def recorded(self, storage, pieces, *, to_host):
        assert storage not in weights
        copies.append((to_host, storage.nbytes()))
        return copy(self, storage, pieces, to_host=to_host)

    patch(Host, "copy", recorded)
    patch(nn.functional, "linear", watched)
    return copies


@pytest.fixture
def copies(monkeypatch):
    return record_copies(monkeypatch.setattr)


def sent(copies):
    return [size for to_host, size in copies if to_host]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, hidden, shared):
        value, gate = self.layer(hidden).chunk(2, dim=-1)
        return hidden + value.sin() * gate * shared[0, : len(hidden)]


class Stack(nn.Module):
    def __init__(self, mode, offload, device="cpu", wrap=lambda forward: forward, resident=0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(4)).to(device)
        self.device = torch.device(device)
        for block in self.blocks:
            block.forward = wrap(recomputed(block.forward, mode))
        if offload:
            offload_activations(list(self.blocks), self.device, lambda: resident)

    def forward(self, tokens):
        source = torch.Generator().manual_seed(tokens)
        hidden = torch.randn(tokens, WIDTH, generator=source).to(self.device).requires_grad_() * 1
        shared = torch.rand(3, tokens, WIDTH, generator=source).to(self.device)
        for block in self.blocks:
            hidden = block(hidden=hidden, shared=shared)
        return hidden.square().mean()


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def assert_equal(found, expected):
    assert expected and all(ours.equal(theirs) for ours, theirs in zip(found, expected, strict=True))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("mode", MODES)
def test_activations_travel_once_and_weights_never(mode, compiled, copies):
    torch.compiler.reset()
    wrap = partial(torch.compile, backend="aot_eager", fullgraph=True) if compiled else lambda forward: forward
    plain, offloaded = Stack(mode, False, wrap=wrap), Stack(mode, True, wrap=wrap)
    for model in (plain, offloaded):
        model(100).backward()

    assert_equal(gradients(offloaded), gradients(plain))
    hidden = 100 * WIDTH * 4
    assert all(size % hidden == 0 for size in sent(copies)), "the weights have another size"
    assert sent(copies).count(3 * hidden) == 1, "what all blocks share"
    if mode == "full":
        assert sent(copies).count(hidden) == 3, "the last block's input stays"
    fetched = [size for to_host, size in copies if not to_host]
    assert sorted([*fetched, 3 * hidden]) == sorted(sent(copies)), "the last block kept what is shared"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("resident", [1, 2, 3, 4])
def test_the_last_blocks_activations_may_stay(copies, resident, device):
    plain, offloaded = Stack("full", False, device), Stack("full", True, device, resident=resident)
    for model in (plain, offloaded):
        model(100).backward()
    assert_equal(gradients(offloaded), gradients(plain))
    assert sent(copies).count(100 * WIDTH * 4) == 4 - resident


@pytest.mark.parametrize("edit", [False, True])
def test_kept_attention_is_computed_once_unless_it_was_edited_in_place(edit):
    class Attention(Block):
        def forward(self, hidden):
            heads = self.layer(hidden)[None, None]
            mixed = nn.functional.scaled_dot_product_attention(*[heads.detach()] * 3)
            return ((mixed.mul_(2) if edit else mixed) * heads)[0, 0, :, :WIDTH].sin()

    def run(mode):
        torch.manual_seed(0)
        blocks = nn.Sequential(*(Attention() for _ in range(3)))
        for block in blocks:
            block.forward = recomputed(block.forward, mode)
        offload_activations(list(blocks), CPU)
        loss = blocks(torch.randn(40, WIDTH)).sum()
        with torch.profiler.profile() as profile:
            loss.backward()
        kernels = [event for event in profile.events() if event.name.endswith("flash_attention_for_cpu")]
        return gradients(blocks), sum(any(one.name == "aten::empty" for one in e.cpu_children) for e in kernels)

    (found, again), (expected, _) = run("attention"), run("none")
    assert_equal(found, expected)
    assert again == 3 * edit


def test_autocast_s_copies_of_weights_stay(copies):
    model = Stack("none", True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(10)
    loss.backward()
    assert sent(copies) and all(size % (10 * WIDTH * 2) == 0 for size in sent(copies))


def test_a_block_s_activations_return_during_the_backward_pass_of_the_next(copies):
    model, fetched = Stack("full", True), []
    for block in model.blocks:
        block.layer.register_forward_pre_hook(lambda *_: fetched.append(len(copies) - len(sent(copies))))
    model(100).backward()
    assert fetched == [0, 0, 0, 0, 1, 2, 3, 3]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_micro_batches_may_be_in_flight_together_or_be_abandoned(mode, device):
    def interleave(model):
        losses = [model(70), model(30)]
        model(55)
        losses.pop(0).backward()
        losses.append(model(101))
        losses.pop(0).backward()
        losses += [model(9), model(70)]
        for loss in reversed(losses):
            loss.backward()
        return gradients(model)

    assert_equal(interleave(Stack(mode, True, device)), interleave(Stack(mode, False, device)))


@pytest.mark.parametrize("device", DEVICES)
def test_host_memory_is_that_of_the_largest_shape_whatever_follows(device):
    model = Stack("none", True, device)
    model(400).backward()
    host = Host.of(model.device)
    largest = host.reserved
    for tokens in torch.randint(5, 400, (100,), generator=torch.Generator().manual_seed(0)).tolist():
        model(tokens).backward()
    assert host.reserved == largest == sum(map(len, host._free)) > 0
    assert all(page.is_pinned() == (device != "cpu") for page in host._free)


def test_a_pass_that_fails_leaves_nothing_behind():
    plain, offloaded = Stack("none", False), Stack("none", True)
    with offloaded.blocks[2].layer.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        offloaded(50)
    for model in (plain, offloaded):
        model(60).backward()
    assert_equal(gradients(offloaded), gradients(plain))
    assert Host.of(CPU).reserved == sum(map(len, Host.of(CPU)._free))


def wan_peak(mode, offload, device="cpu", layers=16):
    """Of a forward and backward pass on 512 tokens, with one trained layer in each block."""
    torch.manual_seed(0)
    shape = {"num_attention_heads": 2, "attention_head_dim": 24, "ffn_dim": 96, "text_dim": 16, "freq_dim": 16}
    model = WanTransformer3DModel(**shape, num_layers=layers).requires_grad_(False).to(device)
    for block in model.blocks:
        block.attn1.to_q.requires_grad_(True)
        block.forward = recomputed(block.forward, mode)
    if offload:
        offload_activations(list(model.blocks), torch.device(device))
    inputs = [one.to(device) for one in (torch.randn(1, 16, 2, 32, 32), torch.tensor([500]), torch.randn(1, 8, 16))]
    gc.collect()  # An earlier model that went in the middle would hide part of the peak.
    with tensor_memory(device) as usage:
        model(*inputs).sample.square().mean().backward()
    return usage.peak


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_the_peak_no_longer_grows_with_the_blocks(mode, device):
    def growth(offload):
        return wan_peak(mode, offload, device, layers=8) - wan_peak(mode, offload, device, layers=4)

    wan_peak(mode, False, device, layers=1)  # a GPU's first matmul allocates a workspace
    assert growth(offload=True) < 0.15 * growth(offload=False)


def assert_same_updates(found, expected):
    assert [report.losses for report in found.reports] == [report.losses for report in expected.reports]
    for ours, theirs in zip(found.gradients, expected.gradients, strict=True):
        assert_equal([ours[name] for name in theirs], list(theirs.values()))


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("wan21-t2v", {"train.activation_checkpointing": "attention", "lora.dropout": 0.2}),
        ("wan21-t2v", {"train.activation_checkpointing": "none", "memory": {"stream_blocks": True, "quantize": "nf4"}}),
        *(
            pytest.param(variant, method | {"train.activation_checkpointing": mode}, marks=pytest.mark.full)
            for variant, method, mode in [
                ("wan22-a14b-t2v", LORA, "full"),
                ("ltx-t2v", LORA, "full"),
                ("hunyuan-video", FULL, "none"),
            ]
        ),
    ],
)
def test_a_run_has_the_same_gradients(new_recipe, variant, keys, copies):
    keys = keys | ({"data.buckets": [{"frames": 9, "height": 64, "width": 128}]} if variant == "ltx-t2v" else {})
    keys |= {"train.batches_per_step": 1}
    expected = observe(new_recipe(keys, variant=variant), 2)
    assert not copies
    assert_same_updates(observe(new_recipe(keys, OFFLOAD, variant=variant), 2), expected)
    assert sent(copies)


def test_a_run_may_resume_with_it_and_exports_the_same(new_recipe, caplog, copies):
    keys = {"train.steps": 3, "train.batches_per_step": 1}
    plain, switched, weights = new_recipe(keys, variant=SHALLOW), new_recipe(keys, variant=SHALLOW), []
    for recipe, until in [(plain, 3), (switched.with_overrides(OFFLOAD), 1), (switched, 2)]:
        with Trainer(recipe) as trainer:
            trainer.fit(until)
            weights.append(weights_of(trainer))
    copies.clear()
    with Trainer(switched.with_overrides(OFFLOAD)) as trainer:
        trainer.fit()
        assert_equal(weights_of(trainer).values(), weights[0].values())
    assert copies and "Changed since" not in caplog.text
    ours, theirs = (next(recipe.output_dir.glob("export/*.safetensors")) for recipe in (switched, plain))
    assert_equal(load_file(ours).values(), load_file(theirs).values())


NONE, RECOMPUTE = ({"train.activation_checkpointing": mode} for mode in ("none", "full"))
LAYOUTS = {
    "ddp": (DDP, LORA | RECOMPUTE),
    "fsdp": (FSDP2, FULL | NONE),
    "fsdp-wrap": (FSDP2, LORA | NONE | {"parallel.wrap": ["WanAtt*", "*Block"]}),
    "context": (FSDP2, LORA | NONE | {"parallel.context": 2}),
    "tensor": (FSDP2, FULL | NONE | {"parallel.tensor": 2}),
    "pipeline": (FSDP2, LORA | NONE | {"parallel.pipeline": 2}),
    "hsdp": (HSDP, LORA | {"train.activation_checkpointing": "attention", "parallel.cpu_offload": True}),
    "gpipe": (FSDP2, FULL | RECOMPUTE | {"parallel.pipeline": 2, "parallel.pipeline_schedule": "gpipe"}),
}


def both_ways(cases):
    copies, results = record_copies(), {}
    for name, (environment, *recipes) in cases.items():
        copies.clear()
        with config(environment):
            results[name] = [observe(recipe, 1) for recipe in recipes], sent(copies)
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "names"),
    [
        (2, ["fsdp", "pipeline"]),
        pytest.param(2, ["ddp", "fsdp-wrap", "context", "tensor"], marks=pytest.mark.full),
        pytest.param(4, ["hsdp", "gpipe"], marks=pytest.mark.full),
    ],
)
def test_every_layout_has_the_same_gradients(new_recipe, processes, names):
    # One shape, so that a pipeline has several micro-batches in flight.
    shape = {"data.buckets": [{"frames": 1, "height": 32, "width": 64}], "train.batches_per_step": 3}
    cases = {
        name: (environment, new_recipe(shape, keys), new_recipe(shape, keys, OFFLOAD))
        for name, (environment, keys) in LAYOUTS.items()
        if name in names
    }
    for results in run_ranks(both_ways, processes, cases):
        for name, ((expected, found), sizes) in results.items():
            assert_same_updates(found, expected)
            assert sizes, name
