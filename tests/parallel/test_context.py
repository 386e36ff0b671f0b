"""Padded context parallelism on a made-up model with three streams. test_layouts.py has the real ones."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from diffusers.models.attention_dispatch import dispatch_attention_fn
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from finetune import UserError
from finetune.core.splits import ContextSplit, TokenStream
from finetune.parallel.context import split_tokens, token_places
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import assert_same_run, observe
from tests.support.variants import Variant

WIDTH, HEADS = 12, 3
TOKENS, GATHERED = ContextParallelInput(split_dim=1, expected_dims=3), ContextParallelOutput(gather_dim=1)
SPLIT = ContextSplit(
    plan={"": dict.fromkeys(("video", "audio", "text", "gain"), TOKENS), "video_out": GATHERED, "audio_out": GATHERED},
    heads=HEADS,
    streams={
        "video": TokenStream("video", "video_out"),
        "audio": TokenStream("audio", "audio_out"),
        "text": TokenStream("text"),
    },
    attention={"joint": (("text", "video"), ("text", "video")), "listen": (("audio",), ("video", "audio"))},
)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(1, 8))
def test_the_places_find_each_token_in_its_order_and_no_padding(lengths, ranks):
    streams = torch.arange(1, sum(lengths) + 1).split(lengths)
    shares = [F.pad(stream, (0, -len(stream) % ranks)).view(ranks, -1) for stream in streams]
    assert torch.cat(shares, dim=1).flatten()[token_places(lengths, ranks)].equal(torch.cat(streams))


class Processor:
    _attention_backend = _parallel_config = None


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.processor = Processor()

    def forward(self, asking, answering, mask=None):
        inputs = (self.query(asking), self.key(answering), self.value(answering))
        heads = (tensor.unflatten(2, (HEADS, -1)) for tensor in inputs)
        return dispatch_attention_fn(*heads, mask, parallel_config=self.processor._parallel_config).flatten(2)


class WithSound(nn.Module):
    def __init__(self):
        super().__init__()
        self.joint, self.listen = Attention(), Attention()
        self.video_out, self.audio_out = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 2)

    def forward(self, video, audio, text, gain):
        video, audio = self.recomputed(video * gain, audio, text)
        return self.video_out(video), self.audio_out(audio)

    def recomputed(self, *streams):
        return checkpoint(self.block, *streams, use_reentrant=False)

    def block(self, video, audio, text):
        joined = torch.cat([text, video], dim=1)
        video = video + self.joint(joined, joined)[:, text.shape[1] :]
        heard = torch.cat([video, audio], dim=1)
        return video, audio + self.listen(audio, heard, heard[:, None, None, :, 0])


def results(model, lengths):
    """The outputs of all passes, which come before one backward pass, and the gradients."""
    torch.manual_seed(1)
    passes = [[torch.randn(2, length, WIDTH, dtype=torch.float64) for length in one] for one in lengths]
    outputs = [output for video, *rest, gain in passes for output in model(video, *rest, gain=gain)]
    sum(output.square().sum() for output in outputs).backward()
    return [output.detach() for output in outputs], [parameter.grad for parameter in model.parameters()]


def assert_like(shared, whole, lengths):
    outputs, gradients = results(shared, lengths)
    for gradient in gradients:
        dist.all_reduce(gradient)
    torch.testing.assert_close((outputs, gradients), results(whole, lengths))


def compare_with_one_process():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    whole = WithSound().double()
    shared, misdescribed, undescribed = (deepcopy(whole) for _ in range(3))
    split_tokens(shared, SPLIT, dist.group.WORLD)
    # Of the video, the sound, the text and the gain. The first two passes have the same shares and other padding.
    lengths = [(7, 5, 4, 7), (8, 4, 6, 1), (1, 1, 2, 1), (6, 3, 9, 6)]
    assert_like(shared, whole, lengths)

    split_tokens(misdescribed, replace(SPLIT, attention={"*": (("video",), ("video",))}), dist.group.WORLD)
    with pytest.raises(UserError, match="Describe its `streams` and `attention`"):
        results(misdescribed, lengths)

    # A plan whose tokens enter under another name than `hidden_states` still serves lengths that need no padding.
    split_tokens(undescribed, ContextSplit(plan=SPLIT.plan, heads=HEADS), dist.group.WORLD)
    whole.zero_grad()
    assert_like(undescribed, whole, [(6, 3, 9, 6)])
    with pytest.raises(UserError, match="Describe its `streams` and `attention`"):
        results(undescribed, lengths)


@pytest.mark.slow
def test_streams_of_any_lengths_give_the_outputs_and_gradients_of_one_process():
    run_ranks(compare_with_one_process, 3)


def observe_each(recipes):
    return [observe(recipe, 1) for recipe in recipes]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "gpu"),
    [
        pytest.param(["flux", "ltx-i2v"], False, id="cpu"),
        pytest.param(["wan21-i2v", "wan21-vace-edit", "ltx-condition"], False, id="others", marks=pytest.mark.full),
        pytest.param(["wan22-ti2v-i2v", "flux", "ltx-i2v"], True, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_each_family_takes_an_odd_number_of_tokens(tiny_model, tmp_path, names, gpu):
    if gpu and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    alone = []
    for name in names:
        variant = Variant(name, tiny_model(name))
        geometry = variant.family.geometry
        variant.size = (variant.size[0], geometry.multiple[0], 3 * geometry.multiple[1])
        assert geometry.tokens(geometry.latent_size(variant.size)) % 2
        alone.append(variant.training_recipe(tmp_path / name, {"data.cache_dir": tmp_path / "cache"}))
    expected = observe_each(alone)
    shared = [one.with_overrides({"parallel.context": 2, "output_dir": one.output_dir / "shared"}) for one in alone]
    ranks = run_ranks(observe_each, 2, shared, env=FSDP2, gpu=gpu)
    for index, run in enumerate(expected):
        assert_same_run([rank[index] for rank in ranks], run)
