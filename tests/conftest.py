import gc
import os
import sys

# Before torch loads: tests run side by side, and nothing may reach the Hub.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")

from tests.support import simulator  # noqa: E402

simulator.install()


def pytest_configure(config):
    # xdist would begin with the files that have most tests, and end with one worker on a file of a few long ones.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    """The files that start processes come first, so that the workers end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if (mark := item.get_closest_marker("hardware")) and simulator.installed():
            pytest.skip(f"a simulated device lacks {mark.args[0]}")


@pytest.fixture(autouse=True)
def streams_in_order():
    yield
    assert not simulator.races()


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


@pytest.fixture(scope="session")
def mixed_clips(tmp_path_factory):
    from tests.support.runs import write_mixed_clips

    return write_mixed_clips(tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def new_recipe(tiny_model, mixed_clips, shared_cache, tmp_path_factory, request):
    """`new_recipe(overrides)` is a small Wan recipe on `mixed_clips`, with a folder of its own and a shared cache.

    Its model has four blocks, or two in a module that is marked `shallow`.
    """
    from tests.support.runs import small_recipe
    from tests.support.tiny import SHALLOW

    usual = SHALLOW if request.node.get_closest_marker("shallow") else "wan21-t2v"

    def recipe(*overrides, variant=usual):
        merged = {"data.cache_dir": shared_cache} | {key: value for layer in overrides for key, value in layer.items()}
        return small_recipe(tiny_model(variant), mixed_clips, tmp_path_factory.mktemp("run"), merged)

    return recipe


@pytest.fixture(autouse=True)
def quick_collections():
    """A Trainer collects garbage several times. Sparing it what is already alive keeps tiny runs short."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def close_trainer():
    """A Trainer left open would save into its folder in the middle of another test."""
    yield
    if (module := sys.modules.get("finetune.engine.trainer")) and module.Trainer._open:
        module.Trainer._open._failed = True
        module.Trainer._open.close()
