"""Wan VACE: text-to-video with a control branch, which is shown a video, a mask and reference images."""

import re
from collections.abc import Callable, Collection
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from torch import Tensor, nn

from finetune.config.model import ModelSettings
from finetune.config.recipe import Recipe
from finetune.core.batch import VIDEO, Batch, StreamSpec, Tensors
from finetune.core.splits import ContextSplit
from finetune.core.tuning import FastPath
from finetune.errors import UserError
from finetune.families.base import Parts
from finetune.families.parts import wan_vae
from finetune.families.requests import SampleRequest
from finetune.families.wan import forward
from finetune.families.wan.family import Wan
from finetune.weights.source import ModelSource

CONTROL, EDIT_MASK = "control", "edit_mask"
_REFERENCE = re.compile(r"reference(?:_(\d+))?")

_BLANKS: WeakKeyDictionary[nn.Module, dict[torch.Size, Tensor]] = WeakKeyDictionary()  # by VAE, and then by size


class WanVACE(Wan):
    """The branch sees a source video in two halves: inactive where the mask is black, and reactive where it is white.

    The source is `control`. A run with only `edit_mask` takes the clip itself, grey wherever it is to be generated.
    Each reference is a further latent frame in front of the video's, and is denoised with it.
    """

    cache_name = "finetune.families.wan.vace:WanVACE"
    name = "wan-vace"
    pipelines: ClassVar = {"t2v": "WanVACEPipeline"}
    block_lists = ("vace_blocks", "blocks")
    lora_targets = tuple(f"vace_{target}" for target in Wan.lora_targets)

    def __init__(self, source: ModelSource, settings: ModelSettings) -> None:
        super().__init__(source, settings)
        self.takes_frame_levels = self.takes_first_frame = False
        self._hints = len(source.config(self.denoisers[0].name)["vace_layers"])
        self._declare(())

    def configure(self, recipe: Recipe) -> None:
        super().configure(recipe)
        if recipe.parallel.pipeline > 1:
            raise UserError(
                f"`parallel.pipeline` cannot work with {self.name}: the hints of its control blocks reach into every "
                "stage. Remove the key. `parallel.context` splits a clip among GPUs too."
            )
        self._declare(recipe.data.inputs)

    def _declare(self, inputs: Collection[str]) -> None:
        self.inpaints_clip = EDIT_MASK in inputs and CONTROL not in inputs
        references = _references({"reference", *inputs})
        self.streams = {
            CONTROL: StreamSpec(optional=True, reads=(EDIT_MASK,)),
            EDIT_MASK: StreamSpec(optional=True, reads=(VIDEO,) if self.inpaints_clip else ()),
            **dict.fromkeys(references, StreamSpec(aligned=False, scored=True, optional=True, letterbox=True)),
        }
        self.pipeline_inputs = {CONTROL: "video", EDIT_MASK: "mask", **dict.fromkeys(references, "reference_images")}

    def encode_media(self, parts: Parts, pixels: Tensor) -> Tensors:
        """A half of the source that shows nothing is not zeros, but the latents of a grey video."""
        blanks, size = _BLANKS.setdefault(parts["vae"], {}), pixels.shape[1:]
        if size not in blanks:
            blanks[size] = wan_vae.encode(parts["vae"], torch.zeros_like(pixels[:1]))["mean"].cpu()
        return super().encode_media(parts, pixels) | {"blank_latents": blanks[size].expand(len(pixels), -1, -1, -1, -1)}

    def encode_input(self, encode: Callable[[Tensor], Tensors], name: str, pixels: Tensors) -> Tensors:
        """The stock pipeline takes the mode of every posterior."""
        if name not in self.pipeline_inputs:
            return super().encode_input(encode, name, pixels)
        if EDIT_MASK not in pixels:
            return {"mean": encode(pixels[name])["mean"]}
        mask = pixels[EDIT_MASK].amax(0) / 2 + 0.5
        active = mask > 0.5
        if name == CONTROL:
            inactive, reactive = (encode(pixels[CONTROL] * part)["mean"] for part in (~active, active))
            return {"mean": reactive, "inactive_latents": inactive}
        encoded = {EDIT_MASK: self._folded(mask)}
        if VIDEO in pixels:
            encoded["inactive_latents"] = encode(pixels[VIDEO] * ~active)["mean"]
        return encoded

    def _folded(self, mask: Tensor) -> Tensor:
        """[F,H,W] in [0, 1] as uint8 at the latent's size, with a channel for each pixel of a cell."""
        frames, height, width = mask.shape
        cells = F.pixel_unshuffle(mask[:, None], self.geometry.space).transpose(0, 1)
        cells = F.interpolate(cells[None], self.geometry.latent_size((frames, height, width)), mode="nearest-exact")
        return (255 * cells[0]).round().to(torch.uint8)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return [block for name in self.block_lists for block in model.get_submodule(name).children()]

    def pack(self, batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
        conditions, blank = batch.conditions, batch.conditions["blank_latents"]
        reactive = batch.streams[CONTROL].clean if CONTROL in batch.streams else blank
        if EDIT_MASK in conditions:
            inactive, mask = conditions["inactive_latents"], conditions[EDIT_MASK] / 255
        else:
            inactive, mask = blank, blank.new_ones(len(blank), self.geometry.space**2, *blank.shape[2:])
        control = torch.cat([inactive, reactive, mask], dim=1)

        # The stock pipeline puts each reference in front of the ones before it, with zeros in its other channels.
        references = [batch.streams[name] for name in reversed(_references(batch.streams))]
        padding = (0, 0, 0, 0, 0, 0, 0, control.shape[1] - blank.shape[1])
        control = torch.cat([*(F.pad(one.clean, padding) for one in references), control], dim=2).to(dtype)
        return super().pack(batch, dtype) | {
            "hidden_states": torch.cat([one.noisy for one in (*references, batch)], dim=2).to(dtype),
            "control_hidden_states": control,
            "control_hidden_states_scale": control.new_ones(self._hints),
        }

    def unpack(self, output: Any, batch: Batch) -> Tensor | Tensors:
        names = _references(batch.streams)[::-1]
        if not names:
            return output[0]
        parts = output[0].split([1] * len(names) + [batch.noisy.shape[2]], dim=2)
        return dict(zip((*names, VIDEO), parts, strict=True))

    def tuning(self, model: nn.Module) -> FastPath:
        return forward.vace_fast_path(model)

    def context_split(self, model: Any) -> ContextSplit:
        """diffusers has no plan for VACE. Both kinds of block get their share of the tokens, so the hints line up."""
        tokens = ContextParallelInput(split_dim=1, expected_dims=3)
        plan = {
            "rope": dict.fromkeys((0, 1), ContextParallelInput(split_dim=1, expected_dims=4, split_output=True)),
            "vace_blocks.0": {"hidden_states": tokens, "control_hidden_states": tokens},
            "blocks.0": {"hidden_states": tokens},
            "proj_out": ContextParallelOutput(gather_dim=1, expected_dims=3),
        }
        return ContextSplit(plan=plan, heads=model.config.num_attention_heads)

    def pipeline_split(self, model: nn.Module) -> None:  # type: ignore[override]
        return None

    def check_inputs(self, inputs: Collection[str]) -> None:
        if EDIT_MASK in inputs and CONTROL not in inputs:
            raise UserError(f"`{EDIT_MASK}` needs a video to edit. Give that as the input `{CONTROL}`.")

    def call_arguments(self, pipeline: Any, request: SampleRequest) -> dict[str, Any]:
        self.check_inputs(request.inputs)
        arguments = super().call_arguments(pipeline, request)
        if EDIT_MASK in request.inputs:
            # As [1,F,3,H,W] in [0, 1], since bytes cannot hold the exact grey that the model trained with.
            video, mask = (request.inputs[name].permute(0, 3, 1, 2)[None] / 255 for name in (CONTROL, EDIT_MASK))
            mask = mask.amax(2, keepdim=True).expand_as(video)
            arguments |= {"video": video.masked_fill(mask > 0.5, 0.5) if self.inpaints_clip else video, "mask": mask}
        return arguments


def _references(inputs: Collection[str]) -> list[str]:
    """`reference`, `reference_2` and so on, in the order of their numbers."""
    found = filter(None, map(_REFERENCE.fullmatch, inputs))
    return [match[0] for match in sorted(found, key=lambda match: (int(match[1] or 0), match[0]))]
