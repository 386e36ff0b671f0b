"""What programs and stored runs rely on. A change here breaks them."""

import finetune
from finetune.core.seeding import derive_seed


def test_the_public_names():
    expected = {"Recipe", "Trainer", "fit", "UserError", "TrainingError", "Family", "Batch", "Geometry", "Process"}
    expected |= {"expand_token_timesteps", "synchronize_frames", "grad_norm", "clip_grad_norm_", "save_pipeline"}
    assert set(finetune.__all__) == expected
    assert all(callable(getattr(finetune, name)) for name in expected)


def test_seeds_stay_the_same_so_that_old_runs_resume_with_their_own_noise():
    assert derive_seed(0, 1, 2, "noise") == 4989585083888325520
