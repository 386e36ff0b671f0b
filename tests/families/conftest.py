from functools import cache

import pytest

from tests.support.tiny import VARIANTS
from tests.support.variants import Variant, matrix

ONLY_IN_FULL = {
    *("wan21-vace-inpaint", "wan22-a14b-flf2v", "h3-i2v"),
    *("ltx2", "ltx23", "ltx2-i2v", "ltx23-flf2v", "ltx25-keyframes", "ltx23-in-context"),
}


@pytest.fixture(scope="session")
def variants(tiny_model):
    """`variants("wan21-t2v")` is that Variant, shared between tests. Leave it as you found it."""
    return cache(lambda name: Variant(name, tiny_model(name)))


@pytest.fixture(params=matrix(VARIANTS.keys() - ONLY_IN_FULL))
def variant(request, variants):
    return variants(request.param)
