"""Code that loads an export in stock diffusers and generates with it."""

import inspect
import json
from pathlib import Path

from finetune.artifacts.lora_import.locate import ADDED_FILE, LORA_FILE
from finetune.artifacts.skeleton import lora_loader, skeleton
from finetune.config.recipe import Recipe
from finetune.core.family import Denoiser
from finetune.families.base import DiffusersFamily


def export_line(place: str = ".") -> str:
    return f"export = {_quoted(place)}  # this folder, or its id on the Hub"


def snippet(folder: Path, recipe: Recipe, family: DiffusersFamily, prompt: str, *, whole: bool) -> str:
    """For the export in `folder`. `whole`: it is a pipeline, not a LoRA."""
    source, pipeline = family.source, family.pipeline_class.__name__
    base = source.path if source.revision else source.folder.resolve().as_posix()
    # Wan's VAE is released and run in fp32, whatever the other components use.
    fp32_vae = "AutoencoderKLWan" in source.index.get("vae", ()) and not family.one_dtype
    dtype = '{"default": dtype, "vae": torch.float32}' if fp32_vae else "dtype"
    imports = ["import torch", f"from diffusers import {pipeline}"]
    lines = [
        export_line(),
        'device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)',
        f"pipe = {pipeline}.from_pretrained({'export' if whole else _quoted(base)}, dtype={dtype})",
    ]
    if source.misnamed and not whole:
        imports += ["from transformers import PreTrainedTokenizerFast"]
        lines += ["# Training used this class. In transformers 5, the model's own drops a prompt's spaces."]
        lines += [
            f'pipe.{name} = PreTrainedTokenizerFast.from_pretrained({_quoted(base)}, subfolder="{name}")'
            for name in source.misnamed
        ]
    for denoiser in () if whole else family.denoisers:
        lines += _load_lora(family, denoiser, recipe.lora.rank if recipe.lora else 0)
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
    if family.task == "i2v":
        imports.insert(2, "from diffusers.utils import load_image")
    return "\n".join([*imports, "", *lines, "", *_to_device(recipe), _generate(recipe, family, prompt)])


def _to_device(recipe: Recipe) -> list[str]:
    warning = "# This takes more memory than training did. On a small GPU, call `pipe.enable_group_offload` instead."
    return [warning] * bool(recipe.memory.quantize or recipe.memory.stream_blocks) + ["pipe.to(device)"]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _load_lora(family: DiffusersFamily, denoiser: Denoiser, rank: int) -> list[str]:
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


def _generate(recipe: Recipe, family: DiffusersFamily, prompt: str) -> str:
    """At the size of the first bucket, where the recipe lists its buckets."""
    takes = inspect.signature(family.pipeline_class.__call__).parameters
    arguments = [f"prompt={_quoted(prompt)}"]
    if family.task == "i2v":
        arguments.append('image=load_image("first_frame.png")')
    for bucket in (recipe.data.buckets or [])[:1]:
        size = {"num_frames": family.call_frames(bucket.frames), "height": bucket.height, "width": bucket.width}
        arguments += [f"{name}={value}" for name, value in size.items() if name in takes]
    arguments += [f"{name}={value!r}" for name, value in family.call_settings().items()]
    call = f"pipe({', '.join(arguments)})"
    return f"frames = {call}.frames[0]" if "num_frames" in takes else f"image = {call}.images[0]"
