import pytest
import torch
from diffusers import WanPipeline
from torch.testing import assert_close

from finetune.demo import showing
from finetune.demo.lesson import MINIATURE
from finetune.demo.pretrain import KEPT_TOKENS, fold_padding, pretrain


@pytest.fixture
def pipeline():
    return showing.stock_pipeline()


def test_it_is_small_holds_no_code_and_names_no_folder():
    files = [path for path in MINIATURE.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 10_000_000
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert not any("_or_path" in path.read_text(encoding="utf-8") for path in files if path.suffix == ".json")


def test_it_compresses_as_wan_does(pipeline):
    with torch.no_grad():
        assert pipeline.vae.encode(torch.zeros(1, 3, 13, 32, 48)).latent_dist.mean.shape[2:] == (4, 4, 6)
    assert (pipeline.vae_scale_factor_temporal, pipeline.vae_scale_factor_spatial) == (4, 8)


def test_any_caption_encodes_and_unknown_words_stay_apart(pipeline):
    captions = ["My dog Zoë, running!", "My cat Zoë, running!", "走る猫 🐈", "word " * 400]
    with torch.no_grad():
        embeddings = pipeline.encode_prompt(captions, None, False, max_sequence_length=512)[0]
    assert embeddings.isfinite().all()
    assert len(embeddings.unique(dim=0)) == len(captions)


@torch.no_grad()
def test_folded_padding_acts_as_all_512_tokens(pipeline):
    text = pipeline.encode_prompt(["a red ball moving up", ""], None, False, max_sequence_length=512)[0]
    inputs = torch.randn(2, 8, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([900.0, 500.0])
    stock = pipeline.transformer(*inputs, text).sample
    fold = fold_padding(pipeline.transformer)
    assert (pipeline.transformer(*inputs, text[:, :KEPT_TOKENS]).sample - stock).abs().max() > 0.1
    fold(1.0)
    assert_close(pipeline.transformer(*inputs, text[:, :KEPT_TOKENS]).sample, stock, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_script_makes_the_shipped_architecture_and_text_encoder(tmp_path, pipeline):
    pretrain(tmp_path, vae_steps=1, denoiser_steps=2, clips_per_scene=1)
    made = WanPipeline.from_pretrained(tmp_path)
    assert made.tokenizer.get_vocab() == pipeline.tokenizer.get_vocab()
    assert_close(made.text_encoder.state_dict(), pipeline.text_encoder.state_dict())
    assert made.scheduler.config.shift == pipeline.scheduler.config.shift
    assert made.transformer.proj_out.weight.abs().min() > 0  # it starts at zero
    for name in ("vae", "transformer"):
        getattr(made, name).load_state_dict(getattr(pipeline, name).state_dict(), strict=True)
