"""Code that loads an export in stock diffusers and generates with it."""

import inspect
import json
from collections.abc import Collection
from pathlib import Path

from finetune.artifacts.model_card.code_text import call, quoted
from finetune.artifacts.model_card.inputs import InputCode
from finetune.artifacts.model_card.loading import base_of, load_pipeline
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
    source = family.source
    classes, loading = load_pipeline(family, whole=whole)
    if family.student and not whole:
        classes.append("FlowMatchEulerDiscreteScheduler")
    imports = ["import torch", f"from diffusers import {', '.join(sorted(set(classes)))}"]
    if source.is_modular and whole:
        imports[0] = "import os\n\nimport torch"
    if family.audio:
        imports.append("from diffusers.utils import encode_video")
    lines = [
        export_line(),
        'device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)',
        *loading,
    ]
    if family.student and not whole:
        lines += ['pipe.scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(export, subfolder="scheduler")']
    if recipe.model.files and not whole:
        lines += ["# Training used other base weights, which the table above names. Load those for the same result."]
    if source.misnamed and not whole:
        imports += ["from transformers import PreTrainedTokenizerFast"]
        lines += ["# Training used this class. In transformers 5, the model's own drops a prompt's spaces."]
        lines += [
            f'pipe.{name} = PreTrainedTokenizerFast.from_pretrained({base_of(source)}, subfolder="{name}")'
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
    imports[2:2] = dict.fromkeys(given.imports)
    lines += ["", *_to_device(recipe.memory), *(["", *given.lines] if given.lines else [])]
    return "\n".join([*imports, "", *lines, *_generate(recipe, family, prompt, size, given.arguments)])


def _to_device(memory: MemorySettings) -> list[str]:
    if memory.quantize or memory.stream_blocks:
        return [
            "# This takes more memory than training did. On a small GPU, call `pipe.enable_group_offload` instead.",
            "pipe.to(device)",
        ]
    return ["pipe.to(device)"]


def _load_lora(family: Family, denoiser: Denoiser, rank: int) -> list[str]:
    file = f"{denoiser.label}/{LORA_FILE}" if denoiser.label else LORA_FILE
    model = f"pipe.{denoiser.name}"
    match lora_loader(family, skeleton(family, denoiser.name)):
        case "pipeline":
            named = f', adapter_name="{denoiser.label}"' if denoiser.label else ""
            second = "" if denoiser.name == "transformer" else f", load_into_{denoiser.name}=True"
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
    """A scheduler of the sound keeps its ratio to the picture's, so that their levels stay paired as in training."""
    shifts = {"scheduler": shift} if shift else {}
    if shift and family.audio and "audio_scheduler" in family.source.components:
        shifts["audio_scheduler"] = shift * family.audio.shift
    lines = []
    for name, own in shifts.items():
        if settings := shift_settings(family.source.config(name), own):
            arguments = ", ".join(f"{key}={value!r}" for key, value in settings.items())
            lines.append(f"pipe.{name} = type(pipe.{name}).from_config(pipe.{name}.config, {arguments})")
    return lines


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
    takes = _call_parameters(family)
    sampling, (frames, height, width) = _sampling(recipe, family), size
    arguments = [f"prompt={quoted(prompt)}"]
    if family.student:
        arguments += [f"num_inference_steps={family.student.steps}", "guidance_scale=1.0"]
    elif sampling.negative_prompt is not None and "negative_prompt" in takes:
        arguments.append(f"negative_prompt={quoted(sampling.negative_prompt)}")
    arguments += given
    asked = family.call_size((family.call_frames(frames), height, width))
    arguments += [f"{name}={value}" for name, value in asked.items() if name in takes]
    if family.audio:
        return _set_shift(family, sampling.shift) + _generate_with_sound(recipe, family, sampling, arguments)
    arguments += [f"{name}={value!r}" for name, value in family.call_settings().items()]
    result, field = ("frames", "frames") if "num_frames" in takes else ("image", "images")
    lines = call(f"{result} = pipe", arguments, f".{field}[0]")
    if family.student:
        return ["torch.manual_seed(0)  # the scheduler draws its noise from the global generator", *lines]
    return _set_shift(family, sampling.shift) + lines


def _call_parameters(family: Family) -> Collection[str]:
    if family.source.is_modular:
        return family.assemble({}).blocks.input_names
    return inspect.signature(family.pipeline_class.__call__).parameters


def _generate_with_sound(recipe: Recipe, family: Family, sampling: ValidationSettings, given: list[str]) -> list[str]:
    """diffusers writes only whole frame rates. At any other, the sound would run apart from the picture."""
    assert family.audio is not None
    fps, settings = max(1, round(recipe.data.fps or family.geometry.fps)), family.call_settings()
    if "frame_rate" in settings:
        settings["frame_rate"] = fps
    if sampling.steps:
        settings |= family.call_schedule(sampling.steps, sampling.shift)
    arguments = [*given, *(f"{name}={value!r}" for name, value in settings.items()), 'output_type="np"']
    if family.source.is_modular:
        lines = [*call("state = pipe", arguments), 'frames, audio = state.get("videos")[0], state.get("audio")[0]']
    else:
        lines = [*call("output = pipe", arguments), "frames, audio = output.frames[0], output.audio[0]"]
    rate = (
        "pipe.vocoder.config.output_sampling_rate"
        if "vocoder" in family.source.components
        else family.audio.sample_rate
    )
    return [*lines, f'encode_video(frames, {fps}, "video.mp4", audio=audio.float().cpu(), audio_sample_rate={rate})']
