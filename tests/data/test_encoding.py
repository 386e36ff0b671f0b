from unittest.mock import Mock

import pytest
import torch

from finetune.errors import TrainingError
from tests.data.kit import PoolingFamily, fill, look
from tests.support.media import write_clip


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("encode_pixels", r"fox\.mp4 in its bucket \(9 frames, height 32, width 32\)\. Lower `data.resolution`"),
        ("media_encoder", "loading the VAE"),
        ("text_encoder", "loading the text encoder"),
        ("encode_caption", "encoding captions"),
    ],
)
def test_an_encoder_that_runs_out_of_memory_is_a_message(method, message, tmp_path):
    write_clip(tmp_path / "clips/fox.mp4", caption="a fox")
    family = PoolingFamily()
    setattr(family, method, Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(TrainingError, match=message):
        fill(look(tmp_path, workers=0), family)
