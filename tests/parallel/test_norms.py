import logging
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from finetune import clip_grad_norm_, grad_norm
from finetune.parallel.norms import zero_nonfinite_
from tests.support.ranks import rank, run_ranks
from tests.support.runs import whole

ORDERS = (1, 2, 3, math.inf)
LIMIT = 0.5


def with_gradient(gradient):
    parameter = nn.Parameter(torch.zeros_like(gradient))
    parameter.grad = gradient.clone()
    return parameter


def plain_norm(gradients, order):
    values = [abs(value) for gradient in gradients for value in gradient.flatten().tolist()]
    return max(values, default=0.0) if order == math.inf else sum(value**order for value in values) ** (1 / order)


@given(
    st.lists(st.lists(st.floats(-64, 64, width=16), max_size=6), max_size=4),
    st.sampled_from([*ORDERS, 0.5]),
    st.sampled_from([None, True, False]),
)
def test_norm_and_clipping_equal_plain_arithmetic(rows, order, foreach):
    gradients = [torch.tensor(row, dtype=torch.float32) for row in rows]
    parameters, expected = [with_gradient(gradient) for gradient in gradients], plain_norm(gradients, order)

    found = clip_grad_norm_((parameter for parameter in parameters), LIMIT, order, foreach=foreach)

    assert (found.dtype, found.shape) == (torch.float32, ())
    assert found.item() == pytest.approx(expected, rel=1e-5)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        torch.testing.assert_close(parameter.grad, gradient * min(1, LIMIT / (expected + 1e-6)))


def test_a_large_gradient_on_the_cpu_loses_no_precision():
    gradient = torch.randn(1536, 8960, generator=torch.Generator().manual_seed(0))
    expected = gradient.double().square().sum().item() ** 0.5
    assert grad_norm(with_gradient(gradient)).item() == pytest.approx(expected, rel=1e-6)


def test_takes_one_tensor_and_counts_a_tied_one_once():
    parameter = with_gradient(torch.tensor([3.0, 4.0]))
    assert grad_norm(parameter) == grad_norm([parameter, parameter, nn.Parameter(torch.ones(2))]) == 5
    clip_grad_norm_([parameter, parameter], 1.0)
    assert parameter.grad.tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_norm_is_fp32_whatever_the_gradients(dtype):
    norm = grad_norm(with_gradient(torch.full((4,), 49152.0, dtype=dtype)))
    assert (norm.dtype, norm.item()) == (torch.float32, 98304.0)


@pytest.mark.parametrize("values", [[3e38, 3e38], [1.0, math.inf], [1.0, math.nan]])
def test_a_norm_that_is_not_finite_changes_no_gradient(values):
    parameter = with_gradient(torch.tensor(values))
    assert not grad_norm(parameter).isfinite()
    assert not clip_grad_norm_(parameter, math.inf).isfinite()
    assert not clip_grad_norm_(parameter, 1.0).isfinite()
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(parameter, 1.0, error_if_nonfinite=True)
    torch.testing.assert_close(parameter.grad, torch.tensor(values), rtol=0, atol=0, equal_nan=True)


def test_bad_arguments_and_unrelated_errors_are_raised():
    parameter = with_gradient(torch.ones(2))
    with pytest.raises(ValueError, match="max_norm"):
        clip_grad_norm_(parameter, 0.0)
    with pytest.raises(ValueError, match="norm_type"):
        grad_norm(parameter, 0)
    with pytest.raises(AttributeError):
        clip_grad_norm_([parameter, "not a tensor"], 1.0)


# Each case lists (shape, mesh, placements). Four ranks; a length of 1 or 3 leaves some of their shards empty.
CASES = {
    "one mesh": [((8, 3), "line", [Shard(0)]), ((4,), "line", [Replicate()])],
    "uneven and empty": [((5, 3), "line", [Shard(0)]), ((1,), "line", [Shard(0)]), ((2, 3), "line", [Shard(1)])],
    "replicas": [((5, 3), "grid", [Replicate(), Shard(0)]), ((3,), "grid", [Replicate(), Replicate()])],
    "partial": [((5, 3), "line", [Partial()])],
    "two meshes": [((6, 4), "grid", [Shard(0), Shard(1)]), ((5,), "rows", [Shard(0)])],
    "mixed": [((5, 3), "line", [Shard(0)]), ((7,), None, None)],
    "two stages": [((5, 3), "rows", [Shard(0)]), ((2,), None, None)],
    "idle stage": [((5, 3), "rows", [Shard(0)])],
}
TORCH_FAILS = ("two meshes", "mixed")


def gradients_of(case, stage):
    source = torch.Generator().manual_seed(stage)
    return [torch.randn(shape, generator=source) for shape, _, _ in CASES[case]] * (case != "idle stage" or stage == 1)


def measure_all():
    torch.distributed.init_process_group("gloo")
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stages", "rows"))
    meshes = {"line": init_device_mesh("cpu", (4,)), "grid": grid, "rows": grid["rows"]}
    said = []
    logging.getLogger("finetune.parallel.norms").addFilter(lambda record: said.append(record.getMessage()))

    def spread(gradient, mesh, placements):
        if placements == [Partial()]:
            return DTensor.from_local(gradient * (rank() + 1) / 10, meshes[mesh], placements)
        return distribute_tensor(gradient, meshes[mesh], placements, src_data_rank=None) if mesh else gradient

    def parameters(case):
        stage = rank() // 2 if "stage" in case else 0
        return [with_gradient(spread(g, *spec[1:])) for g, spec in zip(gradients_of(case, stage), CASES[case])]  # noqa: B905

    results = {"said": said}
    for case in CASES:
        stages = grid["stages"] if "stage" in case else None
        for order in ORDERS:
            own = parameters(case)
            measured = grad_norm(own, order, stages)
            untouched = [whole(parameter.grad) for parameter in own]
            clipped = clip_grad_norm_(iter(own), LIMIT, order, stages)
            results[case, order] = measured, clipped, untouched, [whole(parameter.grad) for parameter in own]
    for case in TORCH_FAILS:
        with pytest.raises((RuntimeError, NotImplementedError, ValueError, AssertionError)):
            torch.nn.utils.clip_grad_norm_(parameters(case), LIMIT)
    own = parameters("two stages")
    if rank() == 3:
        own[0].grad.to_local()[0, :2] = math.nan
    if rank() >= 2:
        own[1].grad[0] = math.inf
    results["nan"] = [grad_norm(own, order, grid["stages"]).item() for order in ORDERS]
    results["zeroed"] = zero_nonfinite_(own, grid["stages"]), grad_norm(own, 2, grid["stages"]).isfinite().item()
    return results


@pytest.fixture(scope="module")
def measured():
    return run_ranks(measure_all, 4)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("case", CASES)
def test_sharded_norm_and_clipping_equal_plain_arithmetic(measured, case, order):
    stages = (0, 1) if "stage" in case else (0,)
    expected = plain_norm([gradient for stage in stages for gradient in gradients_of(case, stage)], order)
    assert expected > LIMIT
    for index, results in enumerate(measured):
        norm, returned, untouched, clipped = results[case, order]
        gradients = gradients_of(case, index // 2 if "stage" in case else 0)
        assert type(norm) is torch.Tensor
        assert norm == returned == measured[0][case, order][0]
        assert norm.item() == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(untouched, gradients)
        torch.testing.assert_close(clipped, [gradient * LIMIT / expected for gradient in gradients])


@pytest.mark.slow
def test_says_once_that_torch_could_not(measured):
    assert [len(results["said"]) for results in measured] == [1, 0, 0, 0]


@pytest.mark.slow
def test_a_fault_on_one_rank_reaches_all_and_replicas_count_once(measured):
    for results in measured:
        assert not any(map(math.isfinite, results["nan"]))
        assert results["zeroed"] == (3, True)


@pytest.mark.gpu
@pytest.mark.hardware("the debug mode that reports waits")
def test_clipping_never_waits_for_the_gpu():
    parameter = with_gradient(torch.tensor([3.0, 4.0], device="cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        norm = clip_grad_norm_(parameter, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert norm.is_cuda
    assert parameter.grad.tolist() == pytest.approx([0.6, 0.8])
