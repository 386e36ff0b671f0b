"""The part of a card's code that hands the stock pipeline what the model was trained to be given."""

import inspect
from dataclasses import dataclass, field
from typing import Self

from finetune.config.objective import ObjectiveSettings
from finetune.config.recipe import Recipe
from finetune.core.geometry import Size
from finetune.families.base import Family

_LOAD_IMAGE = "from diffusers.utils import load_image"
_READ_CLIP = '''\
def read_clip(path, frames={0}, size=({2}, {1})):
    """The start of a clip that runs at {fps:g} fps, cropped to the video's size. A still is repeated."""
    with av.open(path) as file:
        images = [ImageOps.fit(frame.to_image(), size) for frame in islice(file.decode(video=0), frames)]
    return images + images[-1:] * (frames - len(images))
'''
_HIDE = """\
# As in training, what is to be generated is grey.
grey = Image.new("RGB", video[0].size, "gray")
video = [Image.composite(grey, frame, cut.convert("1", dither=0)) for frame, cut in zip(video, mask)]"""

# Arguments whose items a pipeline takes only inside a class of its own: its module and its name.
_WRAPPED = {
    "reference_conditions": ("diffusers.pipelines.ltx2", "LTX2ReferenceCondition"),
    "references": ("diffusers.modular_pipelines.minimax_h3", "MiniMaxH3ImageReference"),
}


@dataclass
class InputCode:
    imports: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # before the pipeline's call
    arguments: list[str] = field(default_factory=list)  # in it

    @classmethod
    def of(cls, recipe: Recipe, family: Family, size: Size) -> Self:
        code = cls()
        if family.appends_keyframes and "conditions" in inspect.signature(family.pipeline_class.__call__).parameters:
            code._add_conditions(recipe.objective, family.geometry.latent_size(size)[0])
        else:
            if family.task == "i2v":
                code.arguments.append('image=load_image("first_frame.png")')
            if family.takes_last_image and recipe.objective.last_frame:
                code.arguments.append('last_image=load_image("last_frame.png")')
        code._add_inputs(recipe, family, size)
        if any("load_image" in line for line in code.lines + code.arguments):
            code.imports.append(_LOAD_IMAGE)
        if others := sorted(recipe.data.inputs.keys() & family.streams.keys() - family.pipeline_inputs.keys()):
            code.lines.append(f"# This pipeline takes no {', '.join(others)}. Give that to `finetune sample --input`.")
        return code

    def _add_conditions(self, objective: ObjectiveSettings, latent_frames: int) -> None:
        """LTX-2's given frames, each at the number of a latent frame."""
        places = {
            "first_frame": (0, objective.first_frame),
            "keyframe": (latent_frames // 2, objective.keyframes and latent_frames > 2),
            "last_frame": (-1, objective.last_frame),
        }
        given = [
            f'    LTX2VideoCondition(load_image("{stem}.png"), index={index}),'
            for stem, (index, is_trained) in places.items()
            if is_trained
        ]
        if given:
            self.imports.append("from diffusers.pipelines.ltx2 import LTX2VideoCondition")
            self.lines += ["conditions = [  # `index` counts latent frames", *given, "]"]
            self.arguments.append("conditions=conditions")

    def _add_inputs(self, recipe: Recipe, family: Family, size: Size) -> None:
        inpaints = getattr(family, "inpaints_clip", False)  # of VACE, whose module would load diffusers
        stems = {name: name for name in recipe.data.inputs} | ({"control": "source"} if inpaints else {})
        values: dict[str, list[str]] = {}
        for name, argument in family.pipeline_inputs.items():
            if name in stems:
                is_still, stem = family.streams[name].letterbox, stems[name]
                value = f'[load_image("{stem}.png")]' if is_still else f'read_clip("{stem}.mp4")'
                if argument in _WRAPPED:
                    module, kind = _WRAPPED[argument]
                    self.imports.append(f"from {module} import {kind}")
                    pixels = value if family.streams[name].aligned else f'load_image("{stem}.png")'
                    value = f"[{kind}({pixels})]"
                values.setdefault(argument, []).append(value)
        lines = [f"{argument} = {' + '.join(parts)}" for argument, parts in values.items()]
        if any("read_clip" in line for line in lines):
            self.imports += ["from itertools import islice", "import av", "from PIL import Image, ImageOps"]
            self.lines.append(_READ_CLIP.format(*size, fps=recipe.data.fps or family.geometry.fps))
        self.lines += [*lines, _HIDE] if inpaints else lines
        self.arguments += [f"{argument}={argument}" for argument in values]
