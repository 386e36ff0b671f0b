"""The step benchmark, at a size that times nothing of interest."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.flops import executed_flops, necessary_flops, stock_flops
from benchmarks.peak import tensor_memory
from benchmarks.step import text, worker
from benchmarks.step.cases import CASES, write_case
from benchmarks.step.contest import contest
from benchmarks.step.widening import widened_kernels

TINY = CASES["tiny"]
LTX = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 12, "cross_attention_dim": 24}
HUNYUAN = {
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 1,
    "attention_head_dim": 16,
    "rope_axes_dim": (4, 6, 6),
}
SHRUNK = {
    "per-token": replace(TINY, per_token=True),
    "full": replace(TINY, rank=None),
    "ltx": replace(CASES["ltx-2b"], transformer=LTX, text_width=24, size=(9, 64, 96)),
    "hunyuan": replace(
        CASES["hunyuan"], transformer=CASES["hunyuan"].transformer | HUNYUAN, text_width=24, size=(5, 32, 32)
    ),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "matmul_rate", lambda device, dtype: 1e11)

    def run(case, rounds=1, profile=True):
        with ThreadPoolExecutor(1) as pool:
            pools = {"stock": pool, "attention": pool}
            return contest(case, tmp_path, pools, rounds=rounds, compile_ours=False, profile=profile)

    return run


def test_stock_and_ours_do_the_same_work_and_the_figures_add_up(run):
    result = run(TINY, rounds=2)
    stock, ours = result["contenders"].values()
    assert stock["work"] == ours["work"]
    assert stock["work"]["inputs"] == [[1, 16, 2, 8, 12]]
    assert len(stock["work"]["trained"]) == 2 * 10 * 2  # blocks, layers, A and B
    assert (result["tokens"], result["caption_tokens"], result["text_length"]) == (48, 50, 128)
    assert ours["speed_to_stock"] == pytest.approx(sum(stock["seconds"]) / sum(ours["seconds"]))
    assert ours["peak_to_stock"] == ours["peak_bytes"] / stock["peak_bytes"]
    assert all(48 * 280 * 2 < figures["peak_bytes"] < 1e8 for figures in (stock, ours))
    assert 0 < ours["outside_share"] < 1 and 0 < ours["matmul_share"] < 1
    # The frozen blocks' matmuls, forward and backward. Attention, adapters and embedders come on top.
    blocks = 2 * 2 * 2 * 48 * (8 * 48 * 48 + 2 * 48 * 280)
    assert blocks < result["necessary_flops"] < 1.6 * blocks
    assert f"{ours['speed_to_stock']:.2f}x" in text.table("tiny", result)
    assert ours["operators"] and "uncounted" not in ours["operators"]


def test_flop_are_counted_as_each_mode_runs_them(tmp_path):
    case = replace(TINY, size=(17, 256, 256))
    write_case(case, tmp_path, configs_only=True)
    needed, stock = necessary_flops(case, tmp_path), stock_flops(case, tmp_path)
    none, attention, full = (executed_flops(case, tmp_path, mode) for mode in ("none", "attention", "full"))
    forward = 2 * 4 * 1280 * 1280 * 48  # of both blocks
    assert [one.self_attention / forward for one in (needed, none, attention, full, stock)] == [1, 1, 1, 2, 2]
    assert 3.5 * forward < needed.total < none.total < attention.total < full.total - forward
    assert none.total < 1.05 * needed.total and full.total == pytest.approx(stock.total, rel=0.05)


@pytest.mark.full
@pytest.mark.parametrize("name", SHRUNK)
def test_every_kind_of_case_runs(run, name):
    result = run(SHRUNK[name])
    stock, ours = result["contenders"].values()
    assert stock["work"] == ours["work"]
    assert any("lora" in parameter for parameter in ours["work"]["trained"]) == (name != "full")
    assert result["caption_tokens"] == 50


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiny", *(pytest.param(name, marks=pytest.mark.full) for name in SHRUNK)])
def test_on_a_gpu(run, name):
    stock, ours = run(SHRUNK.get(name, TINY), profile=False)["contenders"].values()
    assert stock["work"] == ours["work"]
    # The peak is that of the device's allocator, so the contenders did run there.
    assert all(0 < figures["peak_bytes"] < 1e9 for figures in (stock, ours))


@pytest.mark.slow
@pytest.mark.full
def test_the_command(tmp_path):
    command = [sys.executable, "-m", "benchmarks.step", "tiny", "--no-compile", "--json", tmp_path / "figures.json"]
    shown = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stdout
    result = json.loads((tmp_path / "figures.json").read_text())["cases"]["tiny"]
    assert text.table("tiny", result) in shown
    assert [len(figures["seconds"]) for figures in result["contenders"].values()] == [3, 3]
    assert 1e9 < result["matmul_rate"] < 1e16


def attend(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask.detach())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(24, 16), (8, 16), (8,)]),
        (lambda a, b, c: a.clone().addmm_(b.T, c, beta=0.5, alpha=2), [(24, 8), (16, 24), (16, 8)]),
        (torch.baddbmm, [(2, 1, 8), (2, 24, 16), (2, 16, 8)]),
        (attend, [(1, 2, 24, 8), (1, 2, 16, 8), (1, 2, 16, 8), (1, 1, 1, 16)]),
        (F.conv3d, [(1, 4, 2, 4, 4), (8, 4, 1, 2, 2), (8,)]),
    ],
)
def test_widened_kernels_give_the_fp32_result_rounded(function, shapes):
    source = torch.Generator().manual_seed(0)
    narrow = [torch.randn(shape, generator=source).bfloat16().requires_grad_() for shape in shapes]
    wide = [tensor.detach().float().requires_grad_() for tensor in narrow]
    expected = function(*wide)
    upstream = torch.randn(expected.shape, generator=source).bfloat16()
    expected.backward(upstream.float())
    with widened_kernels():
        found = function(*narrow)
        found.backward(upstream)
        assert function(*wide).equal(expected)
    assert found.equal(expected.bfloat16())
    for ours, theirs in zip(narrow[:3], wide, strict=False):
        assert (ours.grad - theirs.grad).norm() < 2**-7 * theirs.grad.norm()


def test_only_the_results_of_widened_kernels_count_as_memory():
    left, heads = torch.ones(256, 64).bfloat16(), torch.ones(1, 2, 256, 16).bfloat16()
    with widened_kernels(), tensor_memory() as usage:
        product = left @ left.T
        attended = F.scaled_dot_product_attention(heads, heads, heads)
    assert usage.left == product.nbytes + attended.nbytes
    assert usage.peak == usage.left + 2 * 256 * 4  # the log-sum-exp
