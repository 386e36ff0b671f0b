import pytest

from tests.support.media import write_clip


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Recipe keys for five clips in three micro-batches, each clip with a `rejected` one."""
    folder = tmp_path_factory.mktemp("pairs")
    for index in range(5):
        write_clip(folder / f"{index}.mp4", seed=index, caption=f"waves {index}")
        write_clip(folder / f"{index}.rejected.mp4", seed=10 + index)
    buckets = [{"frames": 9, "height": 32, "width": 32, "batch_size": 2}]
    return {"data.sources": [folder], "data.buckets": buckets, "data.inputs": {"rejected": "aligned"}}
