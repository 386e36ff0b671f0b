"""Every variant learns through the Trainer, and stock diffusers loads what it learnt."""

import pytest
import torch
from torch.testing import assert_close

from finetune import Trainer
from tests.support.tiny import ONE_OF_EACH_CLASS, VARIANTS
from tests.support.variants import Variant, matrix

LORA_FILE = "pytorch_lora_weights.safetensors"
# What `make test` finetunes whole: a model with unused layers, and one that is not trained by flow matching.
USUAL_WHOLE = ("hunyuan-video15", "cogvideox-2b")


@torch.no_grad()
def predictions(variant, models):
    """Each denoiser's predictions at fixed noise, in the middle of its levels, and their errors."""
    found = {}
    for denoiser in variant.family.denoisers:
        batch = variant.batch(sum(denoiser.levels) / 2)
        for name, prediction in variant.predict_streams(models[denoiser.name], batch).items():
            stream = batch.streams.get(name, batch)
            error = (prediction - stream.target)[:, :, ~stream.given[0]].square().mean()
            found[denoiser.name, name] = prediction, error
    return found


def load_export(variant, export, lora):
    if not lora:
        return variant.load_stock(export)
    pipeline = variant.load_stock()
    for denoiser in variant.family.denoisers:
        home = export / (denoiser.label or "")
        if hasattr(pipeline, "load_lora_weights"):
            second = {} if denoiser.name == "transformer" else {f"load_into_{denoiser.name}": True}
            pipeline.load_lora_weights(home, weight_name=LORA_FILE, **second)
        else:
            getattr(pipeline, denoiser.name).load_lora_adapter(home, weight_name=LORA_FILE)
    return pipeline


def train_and_reload(variant, folder, *, lora):
    steps = 6 * len(variant.family.denoisers) * (2 if variant.family.audio else 1)  # for each loss that must fall
    overrides = {"train.steps": steps} | ({} if lora else {"lora": None})
    with Trainer(variant.training_recipe(folder, overrides)) as trainer:
        before = predictions(variant, trainer.models)
        trainer.fit()
        after = predictions(variant, trainer.models)
    pipeline = load_export(variant, folder / "run/export", lora)
    reloaded = predictions(variant, pipeline.components)
    for name, (prediction, loss) in after.items():
        assert loss < 0.95 * before[name][1], name
        assert_close(reloaded[name][0], prediction, atol=1e-4, rtol=0)
    return pipeline


def test_the_usual_variants_have_every_family_class(variants):
    usual, every = ({type(variants(name).family) for name in names} for names in (ONE_OF_EACH_CLASS, VARIANTS))
    assert usual == every


@pytest.mark.slow
@pytest.mark.parametrize("name", matrix(ONE_OF_EACH_CLASS))
def test_a_lora_lowers_the_loss_and_its_export_gives_the_trainers_output(name, variants, tmp_path):
    train_and_reload(variants(name), tmp_path, lora=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", matrix(USUAL_WHOLE))
def test_a_full_finetune_lowers_the_loss_and_its_export_gives_the_trainers_output(name, variants, tmp_path):
    train_and_reload(variants(name), tmp_path, lora=False)


@pytest.mark.slow
def test_a_whole_export_of_skyreels_keeps_its_block_size(tiny_model, tmp_path):
    variant = Variant("skyreels-df", tiny_model("skyreels-df"), {"objective.frames_per_timestep": 3})
    variant.size = (21, 32, 48)
    assert train_and_reload(variant, tmp_path, lora=False).transformer.config.num_frame_per_block == 3


@pytest.mark.slow
def test_two_experts_each_see_their_own_range_after_the_shift_and_get_a_labelled_file(variants, tmp_path):
    overrides = {"train.steps": 8, "train.batches_per_step": 2, "objective.shift": 12, "model.high_noise_share": 0.25}
    with Trainer(variants("wan22-a14b-t2v").training_recipe(tmp_path, overrides)) as trainer:
        seen = {name: [] for name in trainer.models}
        for name, model in trainer.models.items():
            model.register_forward_pre_hook(
                lambda model, args, kwargs, name=name: seen[name].extend(kwargs["timestep"].tolist()), with_kwargs=True
            )
        trainer.fit()
    assert (len(seen["transformer"]), len(seen["transformer_2"])) == (4, 12)
    assert max(seen["transformer_2"]) < 875 <= min(seen["transformer"])
    high, low = (tmp_path / "run/export" / label / LORA_FILE for label in ("high_noise", "low_noise"))
    assert high.read_bytes() != low.read_bytes()


@pytest.mark.full
def test_bf16_with_recomputation_stays_near_fp32(variant, tmp_path):
    reports = {}
    for name, mode in ("fp32", "none"), ("bf16", "full"):
        overrides = {"train.precision": name, "train.activation_checkpointing": mode}
        with Trainer(variant.training_recipe(tmp_path / name, overrides)) as trainer:
            reports[name] = trainer.step()
    assert reports["bf16"].loss == pytest.approx(reports["fp32"].loss, rel=0.02)
    assert reports["bf16"].grad_norm == pytest.approx(reports["fp32"].grad_norm, rel=0.05)
