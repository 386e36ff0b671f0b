import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.config.training import OptimizerSettings
from finetune.optim.schedule import learning_rate


@pytest.mark.parametrize(
    ("keys", "after_warmup"),
    [
        ({"schedule": "constant"}, [9, 9, 9, 9, 9]),
        ({"schedule": "linear"}, [9, 7, 5, 3, 1]),
        ({"schedule": "cosine"}, [9, 5 + 8**0.5, 5, 5 - 8**0.5, 1]),
        ({"schedule": "cosine_with_restarts", "cycles": 2}, [9, 5, 9, 5, 1]),
        ({"schedule": "polynomial", "power": 2}, [9, 5.5, 3, 1.5, 1]),
        ({"schedule": "multistep", "milestones": [4, 6], "gamma": 0.25}, [9, 2.25, 2.25, 1, 1]),
    ],
)
def test_each_schedule_warms_up_and_falls_to_its_floor(keys, after_warmup):
    settings = OptimizerSettings(lr=9, min_lr=1, warmup_steps=3, **keys)
    assert [learning_rate(settings, applied, 7) for applied in range(8)] == pytest.approx([3, 6, 9, *after_warmup])


@given(
    st.sampled_from(["linear", "cosine", "cosine_with_restarts", "polynomial"]),
    st.integers(0, 20),
    st.integers(1, 50),
    st.integers(0, 100),
)
def test_no_update_is_wasted_or_above_the_peak(schedule, warmup, steps, applied):
    rate = learning_rate(OptimizerSettings(lr=1, schedule=schedule, warmup_steps=warmup), applied, steps)
    assert 0 <= rate <= 1
    assert rate > 0 or applied >= steps
