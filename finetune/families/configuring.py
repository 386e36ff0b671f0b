"""What the trainer does with every family, and so leaves to no subclass."""

from torch import nn

from finetune.config.recipe import Recipe
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.families.parts.schedule import Student
from finetune.families.tiling import can_tile
from finetune.objectives import training_shift


def configure_family(family: Family, recipe: Recipe) -> None:
    """Show a family its recipe. What holds for all families is done here, since `configure` is theirs to replace."""
    if recipe.data.audio and family.audio is None:
        raise UserError(f"`data.audio`: this {family.name} model has no sound. Remove the key, or use LTX-2 or H3.")
    family.trains_audio = family.audio is not None and recipe.data.audio is not False
    family.device_bytes = recipe.memory.device_gb and recipe.memory.device_gb * 10**9
    family.causal = recipe.objective.causal
    if family.causal and (type(family).make_causal is Family.make_causal or not family.takes_frame_levels):
        raise UserError(
            f"This {family.name} model cannot be made causal. Remove `objective.causal`, or use a Wan model that "
            "has one denoiser and takes no image channels."
        )
    if steps := recipe.objective.student_steps:
        shift = training_shift(recipe.objective, family.process, tokens=0)
        if (scheduler := family.student_scheduler(steps, shift)) is None:
            raise UserError(
                f"This {family.name} model cannot be distilled to a few steps. Use a Wan model that has one denoiser."
            )
        family.student = Student(steps, shift, scheduler)
    family.configure(recipe)
    if recipe.memory.tile_vae and not family.tile_vae and not can_tile(vae := family.source.component_class("vae")):
        raise UserError(
            f"`memory.tile_vae`: this {family.name} model's VAE, {vae.__name__}, cannot work in tiles. Remove the key, "
            "and lower `data.resolution` or `data.frames` if the VAE does not fit."
        )
    if recipe.memory.tile_vae is not None:
        family.tile_vae = recipe.memory.tile_vae


def new_denoiser(family: Family, name: str) -> nn.Module:
    """A frozen denoiser without weights, as the family's recipe wants it."""
    model = family.build_denoiser(name).eval().requires_grad_(False)
    if family.causal:
        family.make_causal(model)
    return model


def vouches_for(family: Family, method: str) -> bool:
    """An outside subclass may pack other arguments or add modules, so it must define such a method for itself."""
    kind = type(family)
    return kind.__module__.startswith("finetune.families.") or method in vars(kind)
