import pytest
import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch

from finetune import Trainer, UserError
from tests.support.runs import WELL_CONDITIONED, assert_same_run, observe


def test_the_back_end_runs_self_attention_and_trains_the_same(new_recipe):
    keys = WELL_CONDITIONED | {"train.batches_per_step": 1}
    trainer = Trainer(new_recipe(keys, {"train.attention_backend": "_native_math"}))
    with torch.profiler.profile() as profile:
        trainer.step()
    names = [event.name for event in profile.events()]
    assert names.count("aten::_scaled_dot_product_attention_math") == 4
    assert names.count("aten::_scaled_dot_product_flash_attention_for_cpu") == 4
    found = observe(new_recipe(keys, {"train.attention_backend": "_native_math"}), 1)
    assert_same_run([found], observe(new_recipe(keys), 1))


@pytest.mark.parametrize(
    ("variant", "name", "message"),
    [
        ("wan21-t2v", "flsh", "not one of diffusers' back ends, which are: flash, "),
        ("wan21-t2v", "xformers", "cannot train with float32 attention"),
        ("cogvideox-2b", "native", "always uses torch's attention"),
    ],
)
def test_a_back_end_that_cannot_work_is_refused(new_recipe, variant, name, message):
    bucket = {"data.buckets": [{"frames": 1, "height": 32, "width": 32}]}
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(bucket, {"train.attention_backend": name}, variant=variant))


def test_a_kernel_that_passes_no_gradient_to_its_keys_is_refused(new_recipe, monkeypatch):
    def for_inference(query, key, value, **options):
        return attention_dispatch._native_attention(query, key.detach(), value, **options)

    name = attention_dispatch.AttentionBackendName._NATIVE_MATH
    monkeypatch.setitem(attention_dispatch._AttentionBackendRegistry._backends, name, for_inference)
    with pytest.raises(UserError, match="gives wrong gradients"):
        Trainer(new_recipe({"train.attention_backend": name.value}))


def test_a_kernel_gets_one_dtype_though_the_norms_return_fp32_as_on_cuda(new_recipe, monkeypatch):
    seen, rms_norm = set(), F.rms_norm

    def noting(query, key, value, **options):
        seen.update((query.dtype, key.dtype, value.dtype))
        return attention_dispatch._native_attention(query, key, value, **options)

    name = attention_dispatch.AttentionBackendName._NATIVE_MATH
    monkeypatch.setitem(attention_dispatch._AttentionBackendRegistry._backends, name, noting)
    monkeypatch.setattr(F, "rms_norm", lambda *args: rms_norm(*args).float())
    keys = {"train.attention_backend": name.value, "train.precision": "bf16", "train.batches_per_step": 1}
    observe(new_recipe(keys, {"train.tuning": False}), 1)
    assert seen == {torch.bfloat16}


def test_a_kernel_that_takes_no_mask_can_be_chosen_through_diffusers(new_recipe):
    keys = WELL_CONDITIONED | {"train.batches_per_step": 1}
    found = observe(new_recipe(keys), 1, lambda trainer, _: trainer.model.set_attention_backend("_native_flash"))
    assert_same_run([found], observe(new_recipe(keys), 1))
