import pytest
import torch

from finetune import UserError
from finetune.families.base import SampleRequest
from tests.support.variants import CPU, Variant


def request(variant, steps=2):
    text = {"text": variant.text(), "negative": variant.text("")}
    return SampleRequest(**text, frames=9, height=32, width=32, steps=steps, image=variant.image)


@pytest.mark.parametrize("size", [(9, 64, 96), (33, 256, 512)])
def test_the_shift_grows_with_the_tokens_as_in_the_stock_pipeline(size, variants):
    variant = variants("ltx-t2v")
    frames, height, width = size
    variant.call_stock(num_frames=frames, height=height, width=width, num_inference_steps=3, output_type="latent")
    # The scheduler stretches its levels towards the last one, which keeps the ratios of their distances from 1.
    _, second, third = 1 - variant.stock.scheduler.sigmas[:3]
    tokens = variant.family.geometry.tokens(variant.family.geometry.latent_size(size))
    shift = variant.family.process.shift(tokens)
    assert second / third == pytest.approx((shift / 2 + 1) / (2 * shift + 1), rel=1e-5)
    assert variants("ltx-condition").family.process.shift(tokens) == pytest.approx(shift)


def test_a_bf16_denoiser_samples_from_text_cached_in_fp32(variants):
    variant = variants("ltx-i2v")
    pipeline = variant.family.pipeline({"transformer": variant.denoiser().bfloat16()}, CPU, text=False)
    assert variant.family.generate(pipeline, request(variant)).shape == (9, 32, 32, 3)
    assert pipeline.vae.dtype == torch.bfloat16


def test_one_sampling_step_is_refused(variants):
    variant = variants("ltx-t2v")
    with pytest.raises(UserError, match="at least 2 sampling steps"):
        variant.family.generate(variant.stock, request(variant, steps=1))


def test_image_to_video_needs_given_frames(tiny_model):
    with pytest.raises(UserError, match=r"`objective\.first_frame` is 0"):
        Variant("ltx-i2v", tiny_model("ltx-i2v"), {"objective.first_frame": 0})
