import gc
from functools import cache

import pytest

from tests.support.tiny import VARIANTS
from tests.support.variants import Variant


@pytest.fixture(scope="session")
def variants(tiny_model):
    """`variants("wan21-t2v")` is that Variant, shared between tests. Leave it as you found it."""
    return cache(lambda name: Variant(name, tiny_model(name)))


@pytest.fixture(autouse=True)
def quick_collections():
    """The trainer collects garbage to free its encoders. Skipping what is already alive keeps tiny runs short."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=VARIANTS)
def variant(request, variants):
    return variants(request.param)
