"""Train the miniature pipeline from nothing, on one CPU thread."""

import argparse
import math
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import trange
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from finetune.demo import shapes

TEXT_WIDTH = 32
SMALL_WORDS = ("a", "the", "one", "is", "of", "on", "in", "to", "and", "with", "that", "video", "moving", "slides")
CHANNELS = 8
CROP = 32
VAE_BATCH = 4
SCENES = shapes.scenes(*shapes.KNOWN_SHAPES)
SHIFT = 4.0
DENOISER_BATCH = 32
STOCK_TOKENS, KEPT_TOKENS = 512, 21  # The longest caption has 20 tokens, so the last one kept is always padding.


def pretrain(
    folder: Path, vae_steps: int, denoiser_steps: int, *, clips_per_scene: int = 64, compiled: bool = False
) -> None:
    """Write the pipeline to `folder`. A VAE that an earlier attempt left there is kept."""
    if not (folder / "vae").is_dir():
        torch.manual_seed(0)
        autoencoder = build_vae()
        train_vae(autoencoder, np.random.default_rng(0), vae_steps)
        autoencoder.save_pretrained(folder / "vae")
    pipeline = build_pipeline(AutoencoderKLWan.from_pretrained(folder / "vae"))
    latents = encode_clips(pipeline.vae, np.random.default_rng(1), clips_per_scene)
    if compiled:
        for block in pipeline.transformer.blocks:
            block.compile(dynamic=False)
    train_denoiser(pipeline, latents, np.random.default_rng(2), denoiser_steps)
    pipeline.save_pretrained(folder)


def build_pipeline(trained: AutoencoderKLWan) -> WanPipeline:
    # A copy, whose weights are not mapped from the file that will be saved over and whose config names no folder.
    autoencoder = build_vae().eval()
    autoencoder.load_state_dict(trained.state_dict())
    torch.manual_seed(1)
    tokenizer = build_tokenizer()
    return WanPipeline(
        tokenizer=tokenizer,
        text_encoder=build_text_encoder(tokenizer),
        vae=autoencoder,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=SHIFT),
        transformer=build_denoiser(),
    )


def build_tokenizer() -> T5Tokenizer:
    """Whole words for the demo's world. Any other word is spelt out, and any other character is `<unk>`."""
    words = [*SMALL_WORDS, *shapes.COLOURS, *shapes.DIRECTIONS, *shapes.KNOWN_SHAPES, shapes.NEW_SHAPE]
    characters = "▁" + string.ascii_letters + string.digits + string.punctuation
    vocabulary = [(name, 0.0) for name in ("<pad>", "</s>", "<unk>")]
    vocabulary += [(f"▁{word}", -1.0) for word in words] + [(character, -5.0) for character in characters]
    return T5Tokenizer(vocab=vocabulary, extra_ids=0)


def build_text_encoder(tokenizer: T5Tokenizer) -> UMT5EncoderModel:
    """It stays as initialised: it only has to tell words apart."""
    config = UMT5Config(
        vocab_size=len(tokenizer), d_model=TEXT_WIDTH, d_kv=16, d_ff=32, num_layers=1, num_heads=1, dropout_rate=0.0
    )
    encoder = UMT5EncoderModel(config).eval().requires_grad_(False)
    torch.nn.init.normal_(encoder.get_input_embeddings().weight)
    return encoder


def describe(scene: shapes.Scene, rng: np.random.Generator) -> str:
    """A caption in loose wording, so that the denoiser learns to pass over words that it does not know."""
    if rng.random() < 0.3:
        return scene.caption
    shape = scene.shape if rng.random() < 0.7 else _nonsense(rng)
    words = [rng.choice(["a", "the", "one", ""]), scene.colour, shape, rng.choice(["moving", "slides", "to the"])]
    words.append(scene.direction)
    for _ in range(rng.integers(3)):
        words.insert(rng.integers(len(words) + 1), rng.choice(SMALL_WORDS) if rng.random() < 0.6 else _nonsense(rng))
    return " ".join(words)


def _nonsense(rng: np.random.Generator) -> str:
    return "".join(rng.choice(list(string.ascii_lowercase), rng.integers(1, 4)))


def build_vae() -> AutoencoderKLWan:
    """Wan's architecture, compressing 4 times in time and 8 in space."""
    # Folding 2x2 pixels into channels, as Wan 2.2 does, leaves no convolution at full size.
    return AutoencoderKLWan(
        base_dim=16,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        patch_size=2,
        in_channels=12,
        out_channels=12,
        latents_mean=[0.0] * CHANNELS,
        latents_std=[1.0] * CHANNELS,
    )


def train_vae(vae: AutoencoderKLWan, rng: np.random.Generator, steps: int) -> None:
    def loss_at(progress: float) -> Tensor:
        # Small clips are cheap. The last steps see whole frames, whose middles are far from any border.
        side, count = (CROP, VAE_BATCH) if progress < 0.9 else (shapes.SIDE, VAE_BATCH // 2)
        pixels = as_pixels([_clutter(rng, side) for _ in range(count)])
        with torch.autocast("cpu", torch.bfloat16):
            latents = vae.encode(pixels).latent_dist.mean.float()
            # Noise in place of a KL term: it keeps the latents smooth, and the decoder forgives a denoiser's errors.
            spread = latents.std(dim=(0, 2, 3, 4), keepdim=True) * 0.3 * torch.rand(count, 1, 1, 1, 1)
            error = vae.decode(latents + spread * torch.randn_like(latents)).sample.float() - pixels
        return error.abs().mean() + 2 * error.square().mean()

    minimize(vae, loss_at, steps, lr=4e-3)
    with torch.no_grad():  # The posterior's variance was not trained: make it negligible.
        vae.quant_conv.weight[CHANNELS:] = 0
        vae.quant_conv.bias[CHANNELS:] = -14


def as_pixels(clips: list[NDArray]) -> Tensor:
    """Clips [F,H,W,3] in 0..255 as [B,3,F,H,W] in -1..1."""
    return torch.from_numpy(np.stack(clips)).permute(0, 4, 1, 2, 3) / 127.5 - 1


def _clutter(rng: np.random.Generator, side: int) -> NDArray[np.float32]:
    """Balls and squares, some inside others, so that the VAE can carry more than the denoiser will know."""
    palette = list(shapes.COLOURS.values())
    background = shapes.BACKGROUND if rng.random() < 0.85 else rng.uniform(10, 245, 3)
    canvas = np.full((shapes.FRAMES, side, side, 3), background, np.float32)
    for _ in range(rng.integers(1, side // 16, endpoint=True)):
        heading = list(shapes.DIRECTIONS.values())[rng.integers(4)] if rng.random() < 0.85 else rng.uniform(-1, 1, 2)
        times = np.arange(shapes.FRAMES) - shapes.FRAMES // 2
        path = rng.uniform(2, side - 2, 2) + np.outer(times, heading) * shapes.SPEED
        colour = palette[rng.integers(4)] if rng.random() < 0.8 else rng.uniform(10, 245, 3)
        radius = rng.uniform(11, 16)
        paint_shape = rng.choice(shapes.KNOWN_SHAPES, p=[0.6, 0.4])
        shapes.paint(canvas, paint_shape, colour, path, radius)
        if rng.random() < 0.35:
            inner = background if rng.random() < 0.7 else rng.uniform(10, 245, 3)
            shapes.paint(canvas, "ball", inner, path + rng.uniform(-2, 2, 2), radius * rng.uniform(0.35, 0.7))
    return canvas


def build_denoiser() -> WanTransformer3DModel:
    model = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=24,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=TEXT_WIDTH,
        freq_dim=64,
        ffn_dim=256,
        num_layers=4,
    )
    for block in model.blocks:
        # Rotary positions are the only sign of where a token is. These biases make heads sensitive to them at once.
        nn.init.normal_(block.attn1.to_q.bias, std=0.7)
        nn.init.normal_(block.attn1.to_k.bias, std=0.7)
        for attention in (block.attn1, block.attn2):
            nn.init.constant_(attention.norm_q.weight, 1.5)
            nn.init.constant_(attention.norm_k.weight, 1.5)
    nn.init.zeros_(model.proj_out.weight)
    return model


@torch.no_grad()
def encode_clips(autoencoder: Any, rng: np.random.Generator, per_scene: int) -> Tensor:
    """Normalised latents, [scene,clip,C,F,H,W]. The statistics go into the VAE's config."""
    clips = (as_pixels([scene.draw(rng) for _ in range(per_scene)]) for scene in SCENES)
    latents = torch.stack([torch.cat([autoencoder.encode(x).latent_dist.mean for x in c.split(8)]) for c in clips])
    std, mean = torch.std_mean(latents, dim=(0, 1, 3, 4, 5), keepdim=True)
    autoencoder.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
    return (latents - mean) / std


def train_denoiser(pipeline: WanPipeline, latents: Tensor, rng: np.random.Generator, steps: int) -> None:
    """By flow matching, on balls and squares."""

    def encode(captions: list[str]) -> Tensor:
        return pipeline.encode_prompt(captions, None, False, max_sequence_length=KEPT_TOKENS)[0]

    captions = torch.stack([encode([describe(scene, rng) for _ in range(256)]) for scene in SCENES])
    empty = encode([""])
    fold = fold_padding(pipeline.transformer)

    def loss_at(progress: float) -> Tensor:
        scene = torch.randint(len(SCENES), (DENOISER_BATCH,))
        clean = latents[scene, torch.randint(latents.shape[1], (DENOISER_BATCH,))]
        caption = captions[scene, torch.randint(captions.shape[1], (DENOISER_BATCH,))]
        caption = torch.where(torch.rand(DENOISER_BATCH, 1, 1) < 0.1, empty, caption)
        noise = torch.randn_like(clean)
        level = torch.sigmoid(1.2 * torch.randn(DENOISER_BATCH) + math.log(SHIFT))
        noisy = clean.lerp(noise, level.view(-1, 1, 1, 1, 1))
        # At first the padding would drown the words, so it is faded in.
        fold(min(1, progress / 0.2))
        with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):  # the faster, at these lengths
            prediction = pipeline.transformer(noisy, 1000 * level, caption).sample
        return nn.functional.mse_loss(prediction.float(), noise - clean)

    minimize(pipeline.transformer, loss_at, steps, lr=3e-3)


def fold_padding(model: WanTransformer3DModel) -> Callable[[float], None]:
    """Make `KEPT_TOKENS` of text stand for the 512 that the stock pipeline pads to.

    Wan attends to its padding. Those tokens are all alike, so one whose score is raised by log(n) acts as n do.
    The returned function sets the share of that raise; at 1 the two are equal.
    """
    bias = torch.zeros(1, 1, 1, KEPT_TOKENS)
    for block in model.blocks:
        block.attn2.register_buffer("padding_bias", bias, persistent=False)
        block.attn2.register_forward_pre_hook(_with_padding_bias)

    def fold(share: float) -> None:
        bias[..., -1] = share * math.log(STOCK_TOKENS - KEPT_TOKENS + 1)

    return fold


def _with_padding_bias(attention: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return *args[:2], attention.padding_bias


def minimize(model: nn.Module, loss_at: Callable[[float], Tensor], steps: int, lr: float) -> None:
    """Minimise `loss_at(progress)`, where progress runs from 0 to 1, by Muon for matrices and AdamW for the rest."""
    weights = [p for name, p in model.named_parameters() if name.endswith("weight") and p.ndim > 1]
    others = [p for p in model.parameters() if not any(p is weight for weight in weights)]
    # Muon takes only matrices, so it updates each kernel through a flat view of the same memory.
    matrices = [weight.detach().view(len(weight), -1) for weight in weights]
    optimizers = [
        torch.optim.Muon(matrices, lr=lr, weight_decay=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=lr, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    bar = trange(steps, desc=type(model).__name__, mininterval=10)
    average = 0.0
    for step in bar:
        loss = loss_at(step / steps)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for matrix, weight in zip(matrices, weights, strict=True):
            matrix.grad = None if weight.grad is None else weight.grad.reshape(matrix.shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 50, 1, (1 - step / steps) / 0.7)
            optimizer.step()
        average += (loss.item() - average) / min(step + 1, 100)
        bar.set_postfix(loss=f"{average:.4f}", refresh=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m finetune.demo.pretrain", description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the pipeline")
    parser.add_argument("--vae-steps", type=int, default=3400)
    parser.add_argument("--denoiser-steps", type=int, default=4000)
    parser.add_argument("--compile", action="store_true", help="train a little faster; needs a C++ compiler")
    args = parser.parse_args()
    if (args.folder / "model_index.json").exists():
        parser.error(f"{args.folder} already holds a pipeline. Name a new folder.")
    torch.set_num_threads(1)
    pretrain(args.folder, args.vae_steps, args.denoiser_steps, compiled=args.compile)


if __name__ == "__main__":
    main()
