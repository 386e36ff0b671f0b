import os

# Before torch loads: tests run side by side, and nothing may reach the Hub.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def real_media():
    """A folder of real clips and stills, which is not part of the project."""
    if "FINETUNE_TEST_MEDIA" not in os.environ:
        pytest.skip("FINETUNE_TEST_MEDIA is not set")
    return Path(os.environ["FINETUNE_TEST_MEDIA"]).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("wan21-t2v")` is the folder of a tiny random stock pipeline, built once. Do not change it."""
    from tests.support.tiny import save_tiny

    root = tmp_path_factory.mktemp("models")

    def folder(variant="wan21-t2v"):
        if not (root / variant).exists():
            save_tiny(variant, root / variant)
        return root / variant

    return folder
