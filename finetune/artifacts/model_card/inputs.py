"""The part of a card's code that hands the stock pipeline what the model was trained to be given."""

from dataclasses import dataclass, field
from typing import Self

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


@dataclass
class InputCode:
    imports: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # before the pipeline's call
    arguments: list[str] = field(default_factory=list)  # in it

    @classmethod
    def of(cls, recipe: Recipe, family: Family, size: Size) -> Self:
        code = cls()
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

    def _add_inputs(self, recipe: Recipe, family: Family, size: Size) -> None:
        inpaints = getattr(family, "inpaints_clip", False)  # of VACE, whose module would load diffusers
        stems = {name: name for name in recipe.data.inputs} | ({"control": "source"} if inpaints else {})
        values: dict[str, list[str]] = {}
        for name, argument in family.pipeline_inputs.items():
            if name in stems:
                is_still, stem = family.streams[name].letterbox, stems[name]
                value = f'[load_image("{stem}.png")]' if is_still else f'read_clip("{stem}.mp4")'
                values.setdefault(argument, []).append(value)
        lines = [f"{argument} = {' + '.join(parts)}" for argument, parts in values.items()]
        if any("read_clip" in line for line in lines):
            self.imports += ["from itertools import islice", "import av", "from PIL import Image, ImageOps"]
            self.lines.append(_READ_CLIP.format(*size, fps=recipe.data.fps or family.geometry.fps))
        self.lines += [*lines, _HIDE] if inpaints else lines
        self.arguments += [f"{argument}={argument}" for argument in values]
