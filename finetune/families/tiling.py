"""Making a VAE work in overlapping tiles."""

from typing import Any

from torch import Tensor

_SIZES = [f"tile_sample_{kind}_{side}" for kind in ("min", "stride") for side in ("height", "width")]


def can_tile(vae: type) -> bool:
    """`enable_tiling` alone proves nothing: on the first Cosmos VAE it sets a flag that nothing reads."""
    return all(hasattr(vae, name) for name in ("enable_tiling", "tiled_encode", "tiled_decode"))


def enable_tiling(vae: Any) -> None:
    vae.enable_tiling()
    if type(vae).__name__ == "AutoencoderKLWan" and vae.config.patch_size:
        _encode_tiles_of_pixels(vae)


def _encode_tiles_of_pixels(vae: Any) -> None:
    """Wan 2.2's encoder counts its tiles in patches, not pixels, so the first would be all of a 512 x 512 frame."""
    stock = vae.tiled_encode

    def tiled_encode(patches: Tensor) -> Tensor:
        sizes = {name: getattr(vae, name) for name in _SIZES}
        vae.enable_tiling(**{name: size // vae.config.patch_size for name, size in sizes.items()})
        try:
            return stock(patches)
        finally:
            vae.enable_tiling(**sizes)

    vae.tiled_encode = tiled_encode
