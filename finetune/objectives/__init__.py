"""How samples are noised, and what the denoiser should answer."""

from finetune.config.objective import ObjectiveSettings
from finetune.core.objective import Objective, Process
from finetune.objectives.diffusion import EDM, Diffusion, FlowMatching, VPrediction, training_shift

__all__ = ["build_objective", "training_shift"]

_KINDS: dict[str, type[Diffusion]] = {"flow": FlowMatching, "v_prediction": VPrediction, "edm": EDM}


def build_objective(settings: ObjectiveSettings, process: Process) -> Objective:
    """The objective of the model's own noising process, with levels and weights as the recipe says."""
    return _KINDS[process.kind](settings, process)
