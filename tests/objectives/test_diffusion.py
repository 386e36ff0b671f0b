"""Each objective against the stock scheduler of its process."""

import pytest
import torch
from diffusers import CogVideoXDDIMScheduler, EDMEulerScheduler, FlowMatchEulerDiscreteScheduler
from torch.testing import assert_close

from finetune.config.objective import ObjectiveSettings
from finetune.core.objective import Process
from finetune.core.seeding import generator
from finetune.objectives import build_objective

CLEAN, NOISE = torch.randn(2, 2, 3, 4, 2, 5, generator=generator("latents"))
DDIM = CogVideoXDDIMScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True)
PROCESSES = [Process(), Process(kind="v_prediction", alphas_cumprod=DDIM.alphas_cumprod), Process(kind="edm")]
FLOW, V_PREDICTION, EDM = (build_objective(ObjectiveSettings(), process) for process in PROCESSES)


def at(level):
    return torch.full((2, 4), level)


def test_flow_matching_is_the_stock_process():
    scheduler = FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(sigmas=[0.7])
    noisy, target = FLOW.corrupt(CLEAN, NOISE, at(0.7))
    assert_close(noisy, scheduler.scale_noise(CLEAN, scheduler.timesteps, NOISE))
    assert_close(scheduler.step(target, scheduler.timesteps[0], noisy).prev_sample, CLEAN)


@pytest.mark.parametrize(("level", "step"), [(0.0, 0), (0.4205, 420), (0.9995, 999), (1.0, 999)])
def test_v_prediction_is_the_stock_process(level, step):
    noisy, target = V_PREDICTION.corrupt(CLEAN, NOISE, at(level))
    assert_close(noisy, DDIM.add_noise(CLEAN, NOISE, torch.tensor([step])))
    assert_close(target, DDIM.get_velocity(CLEAN, NOISE, torch.tensor([step])))


@pytest.mark.parametrize("sigma", [0.002, 0.5, 80.0])
def test_edm_is_the_stock_process_and_its_error_is_the_weighted_one(sigma):
    scheduler, sigma = EDMEulerScheduler(), torch.tensor(sigma, dtype=torch.float64)
    clean, noise, levels = CLEAN.double(), NOISE.double(), (sigma / (1 + sigma)).expand(2, 4)
    sample = clean + sigma * noise
    noisy, target = EDM.corrupt(clean, noise, levels)
    assert_close(PROCESSES[2].sigmas(levels), sigma.expand(2, 4))
    assert_close(noisy, scheduler.precondition_inputs(sample, sigma))
    assert_close(scheduler.precondition_outputs(sample, target, sigma), clean)
    error = scheduler.precondition_outputs(sample, target + 0.3, sigma) - clean
    assert_close((sigma**2 + 0.25) / (0.5 * sigma) ** 2 * error**2, torch.full_like(error, 0.09))


@pytest.mark.parametrize("objective", [FLOW, V_PREDICTION, EDM], ids=lambda objective: type(objective).__name__)
def test_each_frame_takes_its_own_level_and_both_ends_are_finite(objective):
    levels = torch.tensor([[0.0, 0.2, 0.9, 1.0], [0.5, 1.0, 0.0, 0.1]])
    together = torch.stack(objective.corrupt(CLEAN, NOISE, levels))
    assert together.dtype == torch.float32
    assert together.isfinite().all()
    for sample in range(2):
        for frame in range(4):
            alone = torch.stack(objective.corrupt(CLEAN, NOISE, at(levels[sample, frame].item())))
            assert_close(together[:, sample, :, frame], alone[:, sample, :, frame])


def test_the_bell_peaks_in_the_middle_and_keeps_the_scale_of_the_loss():
    levels = torch.linspace(0, 1, 1001)[None]
    weights = build_objective(ObjectiveSettings(weighting="bell"), Process()).weight(levels)[0]
    assert weights.mean() == pytest.approx(1, abs=2e-3)
    assert weights.argmax() == 500
    assert 0 <= weights[0] == weights[-1] < 1e-6
    assert torch.equal(FLOW.weight(levels), torch.ones_like(levels))
