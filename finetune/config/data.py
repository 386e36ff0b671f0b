"""Recipe keys that say what is trained on: `data`."""

from pathlib import Path

from finetune.config.model import PathText
from finetune.config.section import Section, key

# Each group is one way to say a thing. Setting a key of one group drops the inherited keys of the other.
BUCKET_FORMS = (("buckets",), ("resolution", "frames"))


class BucketSettings(Section):
    frames: int = key(..., "Frames per sample.", ge=1)
    height: int = key(..., "Height in pixels.", ge=1)
    width: int = key(..., "Width in pixels.", ge=1)
    batch_size: int = key(1, "Samples per micro-batch.", ge=1)


class DataSettings(Section):
    sources: list[PathText] = key([], "Folders, manifest files or Hub datasets.")
    buckets: list[BucketSettings] | None = key(None, "Explicit buckets.")
    resolution: int | None = key(None, "Automatic aspect buckets of about this many pixels squared.", ge=1)
    frames: int | None = key(None, "Frames per sample in automatic buckets.", ge=1)
    fps: float | None = key(None, "Clips are resampled to this rate. Default: the model's.", gt=0)
    caption_dropout: float = key(0.05, "Probability that a sample trains with the empty caption.", ge=0, le=1)
    default_caption: str | None = key(None, "Caption of the files that have none.")
    holdout: int = key(0, "Files kept out of training for the held-out loss.", ge=0)
    cache_dir: Path | None = key(None, "Default: `cache` under `output_dir`. Runs may share one.", on_resume="free")
