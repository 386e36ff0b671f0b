"""Tiny random stock pipelines with the real compression ratios, one for each variant of each family."""

from pkgutil import resolve_name

import torch

# Each variant, and the function under this package that builds its pipeline.
VARIANTS = {
    "wan21-t2v": "wan:t2v",
    "wan21-i2v": "wan:i2v",
    "wan22-ti2v": "wan:ti2v",
    "wan22-ti2v-i2v": "wan:ti2v_from_image",
    "wan22-a14b-t2v": "wan:a14b_t2v",
    "wan22-a14b-i2v": "wan:a14b_i2v",
    "wan21-flf2v": "wan:flf2v",
    "wan22-a14b-flf2v": "wan:a14b_flf2v",
    "wan21-vace": "wan:vace",
    "wan21-vace-inpaint": "wan:vace_inpainting",
    "wan21-vace-edit": "wan:vace_with_all_inputs",
    "skyreels-df": "skyreels:diffusion_forcing",
    "ltx-t2v": "ltx:t2v",
    "ltx-i2v": "ltx:i2v",
    "ltx-condition": "ltx:condition",
    "ltx2": "ltx2:v20",
    "ltx23": "ltx2:v23",
    "ltx25": "ltx2:v25",
    "ltx2-i2v": "ltx2:i2v",
    "ltx23-flf2v": "ltx2:flf2v",
    "ltx25-keyframes": "ltx2:keyframes",
    "ltx23-in-context": "ltx2:in_context",
    "hunyuan-video": "hunyuan_video:first",
    "hunyuan-video15": "hunyuan_video:second",
    "cogvideox-2b": "cogvideox:small",
    "cogvideox-5b": "cogvideox:large",
    "cogvideox-5b-i2v": "cogvideox:large_i2v",
    "cogvideox15-t2v": "cogvideox:paired",
    "cogvideox15-i2v": "cogvideox:paired_i2v",
    "cosmos1-t2v": "cosmos:predict1_t2v",
    "cosmos1-i2v": "cosmos:predict1_i2v",
    "cosmos2-i2v": "cosmos:predict2",
    "cosmos25-t2v": "cosmos:predict25",
    "cosmos25-i2v": "cosmos:predict25_i2v",
    "flux": "flux:dev",
    "h3": "h3:t2v",
    "h3-i2v": "h3:i2v",
    "h3-fl2v": "h3:fl2v",
    "h3-ref": "h3:ref",
}
# One variant for each family class. `make test` trains these, and `make test-full` all.
ONE_OF_EACH_CLASS = (
    *("wan22-a14b-i2v", "skyreels-df", "ltx-i2v", "ltx-condition", "hunyuan-video", "hunyuan-video15"),
    *("cogvideox15-i2v", "cosmos1-i2v", "cosmos2-i2v", "cosmos25-i2v", "flux", "wan21-vace-edit", "ltx25"),
    "h3",
)
# wan21-t2v with two blocks in place of four. A tiny run's time goes with its number of tensors.
SHALLOW = "wan21-shallow"


def builder(variant):
    home = "wan:shallow" if variant == SHALLOW else VARIANTS[variant]
    return resolve_name(f"{__name__}.{home}")


def save_tiny(variant, folder):
    """Write the variant's pipeline to `folder`: the same weights every time, and the caller's random state is kept."""
    build = builder(variant)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        build().save_pretrained(folder)
    return folder
