"""Code that loads an export in stock diffusers and generates with it."""

import inspect
import json
from pathlib import Path

from finetune.artifacts.model_card.inputs import InputCode
from finetune.artifacts.run_folder import RunFolder
from finetune.artifacts.sizes import sample_size
from finetune.config.data import DataSettings
from finetune.config.memory import MemorySettings
from finetune.config.monitoring import ValidationSettings
from finetune.config.recipe import Recipe
from finetune.core.geometry import Geometry, Size
from finetune.data.buckets import aspect_sizes
from finetune.families.base import Denoiser, Family
from finetune.families.parts.schedule import shift_settings
from finetune.models.skeleton import lora_loader, skeleton
from finetune.weights.lora.locate import ADDED_FILE, LORA_FILE


def export_line(place: str = ".") -> str:
    return f"export = {quoted(place)}  # this folder, or its id on the Hub"


def snippet(folder: Path, recipe: Recipe, family: Family, prompt: str, *, whole: bool) -> str:
    """For the export in `folder`. `whole`: it is a pipeline, not a LoRA."""
    source, pipeline = family.source, family.pipeline_class.__name__
    base = source.path if source.revision else source.folder.resolve().as_posix()
    # Wan's VAE is released and run in fp32, whatever the other components use.
    fp32_vae = "AutoencoderKLWan" in source.index.get("vae", ()) and not family.one_dtype
    dtype = '{"default": dtype, "vae": torch.float32}' if fp32_vae else "dtype"
    pinned = f", revision={quoted(source.revision)}" if source.revision else ""
    variant = next(filter(None, map(source.variant, source.components)), None)
    of_variant = f", variant={quoted(variant)}" if variant else ""
    pretrained = "export" if whole else quoted(base) + pinned + of_variant
    imports = ["import torch", f"from diffusers import {pipeline}"]
    lines = [
        export_line(),
        'device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)',
        f"pipe = {pipeline}.from_pretrained({pretrained}, dtype={dtype})",
    ]
    if family.student and not whole:
        imports[1] = f"from diffusers import FlowMatchEulerDiscreteScheduler, {pipeline}"
        lines += ['pipe.scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(export, subfolder="scheduler")']
    if recipe.model.files and not whole:
        lines += ["# Training used other base weights, which the table above names. Load those for the same result."]
    if source.misnamed and not whole:
        imports += ["from transformers import PreTrainedTokenizerFast"]
        lines += ["# Training used this class. In transformers 5, the model's own drops a prompt's spaces."]
        lines += [
            f'pipe.{name} = PreTrainedTokenizerFast.from_pretrained({quoted(base)}{pinned}, subfolder="{name}")'
            for name in source.misnamed
        ]
    if recipe.lora and not whole:
        for denoiser in family.denoisers:
            lines += _load_lora(family, denoiser, recipe.lora.rank)
    added = sorted(file.relative_to(folder).as_posix() for file in folder.rglob(ADDED_FILE))
    by_peft = any("LoraConfig" in line for line in lines)
    if by_peft:
        imports += ["from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict"]
    if added or by_peft:
        imports += ["from safetensors.torch import load_file"]
        lines[0] = 'export = "."  # this folder, on your own disk'
    if added:
        lines += ["", f"# {recipe.model.family} adds modules that the stock pipeline does not run. Their weights:"]
        lines += [f'added = {{name: load_file(f"{{export}}/{{name}}") for name in {json.dumps(added)}}}']
    size = trained_size(recipe, family.geometry)
    given = InputCode.of(recipe, family, size)
    imports[2:2] = given.imports
    lines += ["", *_to_device(recipe.memory), *(["", *given.lines] if given.lines else [])]
    return "\n".join([*imports, "", *lines, *_generate(recipe, family, prompt, size, given.arguments)])


def _to_device(memory: MemorySettings) -> list[str]:
    if memory.quantize or memory.stream_blocks:
        return [
            "# This takes more memory than training did. On a small GPU, call `pipe.enable_group_offload` instead.",
            "pipe.to(device)",
        ]
    return ["pipe.to(device)"]


def quoted(text: str) -> str:
    """A Python string on one line, which cannot end the block of code around it."""
    quoted = json.dumps(text, ensure_ascii=False).replace("`", "\\x60")
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in quoted)


def _load_lora(family: Family, denoiser: Denoiser, rank: int) -> list[str]:
    file = f"{denoiser.label}/{LORA_FILE}" if denoiser.label else LORA_FILE
    model = f"pipe.{denoiser.name}"
    match lora_loader(family, skeleton(family, denoiser.name)):
        case "pipeline":
            named = f', adapter_name="{denoiser.label}"' if denoiser.label else ""
            second = ", load_into_transformer_2=True" if denoiser.name == "transformer_2" else ""
            return [f'pipe.load_lora_weights(export, weight_name="{file}"{named}{second})']
        case "model":
            return [f'{model}.load_lora_adapter(export, weight_name="{file}")']
    return [
        f'lora = {{key.removeprefix("transformer."): value for key, value in load_file(f"{{export}}/{file}").items()}}',
        f'config = LoraConfig(r={rank}, lora_alpha={rank}, target_modules=[key.split(".lora_")[0] for key in lora])',
        f"inject_adapter_in_model(config, {model}, state_dict=lora)",
        f"set_peft_model_state_dict({model}, lora)",
    ]


def _sampling(recipe: Recipe, family: Family) -> ValidationSettings:
    """The run's settings for its samples. The makers' fill those that its recipe does not hold."""
    return recipe.with_defaults({"validation": family.defaults().get("validation", {})}).validation


def _set_shift(family: Family, shift: float | None) -> list[str]:
    settings = shift_settings(family.source.config("scheduler"), shift) if shift else None
    if not settings:
        return []
    arguments = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return [f"pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, {arguments})"]


def trained_size(recipe: Recipe, geometry: Geometry) -> Size:
    """What the run trained at, since a pipeline's default can be far from it. With chunks, the first chunk."""
    sizes = RunFolder(recipe.output_dir).trained_sizes() or [_wide_bucket(recipe.data, geometry)]
    frames, height, width = sample_size(recipe.data.buckets, geometry, sizes)
    if chunks := recipe.objective.chunks:
        frames = min(frames, max(geometry.min_frames, (chunks.frames - 1) * geometry.time + 1))
    return frames, height, width


def _wide_bucket(data: DataSettings, geometry: Geometry) -> Size:
    """The automatic bucket nearest to 16:9, which stands in where a run's summary is gone."""
    height, width = min(
        aspect_sizes((data.areas or [512])[0], geometry), key=lambda size: abs(size[1] / size[0] - 16 / 9)
    )
    return geometry.longest_length(max(data.lengths, default=49)), height, width


def _generate(recipe: Recipe, family: Family, prompt: str, size: Size, given: list[str]) -> list[str]:
    takes = inspect.signature(family.pipeline_class.__call__).parameters
    sampling, (frames, height, width) = _sampling(recipe, family), size
    arguments = [f"prompt={quoted(prompt)}"]
    if family.student:
        arguments += [f"num_inference_steps={family.student.steps}", "guidance_scale=1.0"]
    elif sampling.negative_prompt is not None and "negative_prompt" in takes:
        arguments.append(f"negative_prompt={quoted(sampling.negative_prompt)}")
    arguments += given
    asked = family.call_size((family.call_frames(frames), height, width))
    arguments += [f"{name}={value}" for name, value in asked.items() if name in takes]
    arguments += [f"{name}={value!r}" for name, value in family.call_settings().items()]
    result, field = ("frames", "frames") if "num_frames" in takes else ("image", "images")
    call = [f"{result} = pipe(", *(f"    {argument}," for argument in arguments), f").{field}[0]"]
    if family.student:
        return ["torch.manual_seed(0)  # the scheduler draws its noise from the global generator", *call]
    return _set_shift(family, sampling.shift) + call
