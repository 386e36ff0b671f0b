"""Image-to-video for models whose only condition is a clean first latent frame."""

from finetune.config.recipe import Recipe
from finetune.errors import UserError


def require_first_frame(recipe: Recipe) -> None:
    """Refuse an image-to-video run that would never show the model an image."""
    objective = recipe.objective
    if not (objective.first_frame or objective.chunks):
        raise UserError(
            "This model learns image-to-video from given first frames, and `objective.first_frame` is 0. "
            "Raise it, or set `model.task: t2v`."
        )
