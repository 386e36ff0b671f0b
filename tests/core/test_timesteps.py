from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune import expand_token_timesteps

sizes = st.tuples(*[st.integers(1, 3)] * 3)


@given(grid=sizes, patch=sizes, batch=st.integers(1, 3))
def test_each_token_gets_the_timestep_of_its_frame(grid, patch, batch):
    per_patch = 998.4 - torch.arange(batch * grid[0]).view(batch, -1)
    latent = [count * size for count, size in zip(grid, patch, strict=True)]
    tokens = expand_token_timesteps(per_patch.repeat_interleave(patch[0], dim=1), latent, patch)
    frames = [frame for frame, _, _ in product(*map(range, grid))]
    assert torch.equal(tokens, per_patch[:, frames])


@given(grid=sizes, patch=sizes)
def test_one_timestep_per_sample_is_that_timestep_on_every_frame(grid, patch):
    latent = [count * size for count, size in zip(grid, patch, strict=True)]
    timesteps = torch.tensor([998.4, 0.25])
    per_frame = timesteps[:, None].expand(-1, latent[0])
    assert torch.equal(
        expand_token_timesteps(timesteps, latent, patch), expand_token_timesteps(per_frame, latent, patch)
    )


@given(latent=st.tuples(*[st.integers(1, 7)] * 3), patch=sizes)
def test_a_patch_must_divide_the_latent(latent, patch):
    if any(size % step for size, step in zip(latent, patch, strict=True)):
        with pytest.raises(ValueError, match="does not divide"):
            expand_token_timesteps(torch.ones(1), latent, patch)
    else:
        tokens = expand_token_timesteps(torch.ones(1), latent, patch)
        assert tokens.numel() * torch.tensor(patch).prod() == torch.tensor(latent).prod()


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float64])
def test_the_result_is_fp32_under_autocast_too(dtype):
    with torch.autocast("cpu", torch.bfloat16):
        assert (
            expand_token_timesteps(torch.tensor([[500, 2]], dtype=dtype), (2, 2, 2), (1, 2, 2)).dtype == torch.float32
        )


@pytest.mark.parametrize(
    ("timesteps", "latent", "message"),
    [
        ([[1.0, 1.0, 2.0, 3.0]], (4, 2, 2), "differ inside a temporal patch"),
        ([[1.0, 1.0]], (4, 2, 2), r"must be \[B\] or \[B,4\]"),
        (1.0, (4, 2, 2), r"must be \[B\] or \[B,4\]"),
        ([1.0], (4, 2), "three positive numbers"),
        ([1.0], (0, 2, 2), "three positive numbers"),
    ],
)
def test_what_cannot_be_expanded_is_an_error(timesteps, latent, message):
    with pytest.raises(ValueError, match=message):
        expand_token_timesteps(torch.tensor(timesteps), latent, (2, 2, 2))
