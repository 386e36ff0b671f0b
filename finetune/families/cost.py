"""What a sample costs to train on, from the model's config alone.

`data.batch_size: auto` rests on it, so any change to these numbers changes the order of those runs.
"""

from dataclasses import dataclass
from math import prod

from finetune.config.recipe import Recipe
from finetune.core.geometry import Geometry, Size
from finetune.families.base import Family

_CAPTION = 128  # tokens that cross-attention reads, once the fast path has shortened the text


@dataclass(frozen=True, kw_only=True)
class Cost:
    """In FLOP of one block, for one sample. Only the ratios between sizes matter."""

    geometry: Geometry
    width: int
    ffn: int  # the width of the feed-forward layers
    joint_text: int  # as in `Family`
    added_frames: int = 0  # latent frames, one for each reference picture
    longest_pass: int | None = None  # latent frames of a chunk with its context

    def __call__(self, size: Size) -> int:
        """Of the longest pass over a sample of this size in pixels."""
        frames, height, width = self.geometry.latent_size(size)
        return self.of_pass((min(frames, self.longest_pass or frames), height, width))

    def of_pass(self, latent_size: Size) -> int:
        """Layers cost about three forward passes, with their recomputation, and attention three and a half."""
        frames, rows, columns = latent_size
        tokens = self.geometry.tokens((frames + self.added_frames, rows, columns)) + self.joint_text
        layers, scores = tokens * (4 * self.width + 2 * self.ffn), tokens**2
        if not self.joint_text:
            layers += 2 * self.width * (tokens + _CAPTION)
            scores += tokens * _CAPTION
        return self.width * (6 * layers + 14 * scores)


def attention_heads(family: Family) -> tuple[int, int] | None:
    """Their number and their size. None for a model whose config does not give them as diffusers' transformers do."""
    config = family.source.config(family.denoisers[0].name)
    heads, size = config.get("num_attention_heads"), config.get("attention_head_dim")
    return (heads, size) if isinstance(heads, int) and isinstance(size, int) else None


def cost_of(family: Family, recipe: Recipe) -> Cost | None:
    """None where the `attention_heads` are unknown."""
    if (heads := attention_heads(family)) is None:
        return None
    config, chunks, width = family.source.config(family.denoisers[0].name), recipe.objective.chunks, prod(heads)
    return Cost(
        geometry=family.geometry,
        width=width,
        ffn=config.get("ffn_dim") or round(width * (config.get("mlp_ratio") or 4)),
        joint_text=family.joint_text,
        added_frames=len(recipe.data.inputs.keys() & family.letterboxed),
        longest_pass=chunks.context + chunks.frames if chunks else None,
    )
