"""In-context references: the `data.inputs` whose clean tokens follow the clip's."""

import re
from collections.abc import Mapping

from diffusers.video_processor import VideoProcessor
from PIL import Image
from torch import Tensor

from finetune.core.batch import StreamSpec
from finetune.errors import UserError

_NAME = re.compile(r"control|reference(?:_(\d+))?")


def streams(inputs: Mapping[str, str], downscale: int) -> dict[str, StreamSpec]:
    """In the order of the sequence: `control`, `reference`, `reference_2` and so on."""
    matches = filter(None, map(_NAME.fullmatch, inputs))
    names = [match[0] for match in sorted(matches, key=lambda match: (match[0] != "control", int(match[1] or 0)))]
    if downscale > 1 and not names:
        raise UserError(
            "`model.reference_downscale` is for a `control` or a `reference` in `data.inputs`, and this recipe has "
            "neither. Declare one, or remove the key."
        )
    return {name: StreamSpec(aligned=inputs[name] == "aligned", optional=True, downscale=downscale) for name in names}


def shrunk(pixels: Tensor, downscale: int) -> Tensor:
    """[3,F,H,W] in [-1, 1], made smaller as the stock pipeline does it: as PIL images."""
    if downscale == 1:
        return pixels
    frames = (127.5 * (pixels + 1)).round().byte().permute(1, 2, 3, 0).cpu().numpy()
    height, width = (side // downscale for side in pixels.shape[2:])
    processor = VideoProcessor(resample="bilinear")
    return processor.preprocess_video(list(map(Image.fromarray, frames)), height, width, resize_mode="crop")[0]
