"""A control reaches the model beside the very pixels that it describes, and a run without one is as it was."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d

from finetune import Trainer
from finetune.data import BatchSampler
from finetune.families.wan.family import Wan
from tests.data.kit import look
from tests.support.media import write_frames

CELL = 16  # pixels of the clip for each latent cell


class Readable(Wan):
    """Its latents are block averages without noise, so a test can read the frames in a batch."""

    def media_encoder(self, device):
        def encode(pixels):
            mean = avg_pool2d(pixels[:, ::4], 8)[torch.arange(self.geometry.channels) % 3]
            return {"mean": mean, "std": torch.zeros_like(mean)}

        return encode


def coded(moments, cell):
    """Upright frames of 6 by 8 cells. Red tells the moment, green a cell's row and blue its column."""
    codes = np.stack(np.meshgrid(2 * np.asarray(moments), 30 * np.arange(6), 30 * np.arange(8), indexing="ij"), -1)
    return codes.repeat(cell, 1).repeat(cell, 2).astype(np.uint8)


def write_turned(path, frames, degrees, fps):
    stored = np.ascontiguousarray(np.rot90(frames, -degrees // 90, (1, 2)))
    options = {"codec": "png", "pix_fmt": "rgb24", "prepare": lambda stream: stream.set_display_rotation(degrees)}
    return write_frames(path, stored, fps=fps, **options)


def decoded(latents):
    """The moment, row and column that each cell shows, [3,F,H,W]."""
    return ((latents[0, :3] + 1) * 127.5 / torch.tensor([2, 30, 30])[:, None, None, None]).round().long()


@pytest.mark.shallow
@pytest.mark.parametrize(
    ("moments", "fps", "degrees", "cell"),
    [(range(0, 96, 2), 16, 0, 8), (np.arange(192) // 2, 64, 180, 16), (range(96), 25, -90, 24)],
    ids=["smaller-and-slower", "faster", "larger-and-retimed"],
)
def test_a_control_stays_aligned_through_rotation_resampling_windows_crops_and_chunks(
    tmp_path, new_recipe, moments, fps, degrees, cell
):
    write_turned(tmp_path / "clips/a.mov", coded(range(96), CELL), 90, fps=32)
    write_turned(tmp_path / "clips/a.control.mov", coded(moments, cell), degrees, fps)
    crop = f"{2 * CELL}:{CELL}:{6 * CELL}:{4 * CELL}"  # of which the square bucket keeps the middle
    (tmp_path / "clips/metadata.csv").write_text(f"video,text,start_frame,end_frame,crop\na.mov,x,10,90,{crop}\n")
    keys = {
        "model.family": f"{__name__}:Readable",
        "data.sources": [tmp_path / "clips"],
        "data.buckets": [{"frames": 17, "height": 32, "width": 32}],
        "data.inputs": {"control": "aligned"},
        "data.fps": 16,
        "data.windows": "all",
        "objective.chunks": {"frames": 2, "context": 1},
        "train.batches_per_step": 2,
    }
    with Trainer(new_recipe(keys)) as trainer:
        prefetcher = trainer._live.run.prefetcher
        batches = [item.batch for items in prefetcher.work(prefetcher.plan(1, 0, 0)) for item in items]
    shown = []
    for batch in batches:
        moment, row, column = clip = decoded(batch.clean)
        assert decoded(batch.streams["control"].clean).equal(clip)
        assert (row == torch.arange(1, 5)[:, None]).all() and (column == torch.arange(3, 7)).all()
        shown.append(moment[:, 0, 0].tolist())
    # A latent frame is four frames at 16 fps, and so eight of the clip's.
    chunks = [[first + 8 * frame for frame in chunk] for first in (10, 44) for chunk in ([0, 1], [1, 2, 3], [3, 4])]
    assert sorted(shown) == chunks


def test_a_run_that_uses_nothing_new_has_the_keys_and_the_order_of_the_first_release(tmp_path):
    """Its files are not compressed, so their bytes do not depend on the version of an encoder."""
    (folder := tmp_path / "clips").mkdir()
    for number in range(3):
        frames = b"".join(b"FRAME\n" + bytes([16 + 60 * number + frame]) * 3072 for frame in range(20))
        (folder / f"clip{number}.y4m").write_bytes(b"YUV4MPEG2 W32 H32 F16:1 Ip A1:1 C444\n" + frames)
        Image.new("RGB", (32, 32), (number, 90, 200)).save(folder / f"still{number}.bmp")
    Image.new("RGB", (32, 32), "white").save(folder / "clip0.mask.bmp")
    found = look(tmp_path, resolution=32, frames=9, windows="all", default_caption="x")
    order = [batch.samples[0] for batch in BatchSampler(found.samples, seed=3).batches(0, 9)]
    keys = " ".join("+".join(key[:6] for key in sample.keys) for sample in order)
    assert keys == "351653 b96519 14ce38 a336e5 eac1f9 b234c5 8a57cd 91fa3e+e4b44e c2488b+2acea2"
    assert found.fingerprint == "be1c2a6c278d0f024076c581767579ed"
