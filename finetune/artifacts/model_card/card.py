"""The card's facts and its text. Text from outside is written so that Markdown shows it as it is."""

import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from finetune.artifacts.model_card.rollout import rollout_snippet
from finetune.artifacts.model_card.snippet import snippet
from finetune.artifacts.run_folder import RunFolder, steps_in
from finetune.config.data import DataSettings
from finetune.config.model import HelperSettings
from finetune.config.objective import CausalSettings, ChunkSettings
from finetune.config.recipe import Recipe
from finetune.core.files import write_text
from finetune.errors import counted
from finetune.families.base import Family
from finetune.families.parts.schedule import Student
from finetune.weights.lora.locate import LORA_FILE
from finetune.weights.source import ModelSource

CARD_FILE = "README.md"
_SAMPLES = "samples"  # the export's folder of videos


def write_card(
    folder: Path, recipe: Recipe, family: Family, *, step: int, format: str, ema: bool, in_diffusers: bool
) -> None:
    """Describe the export in `folder`, and copy the run's samples into it. It names no clip and quotes no caption."""
    source = family.source
    whole = recipe.lora is None or format == "merged"
    licence, triggers = _read_licence(source), trigger_words(recipe.data)
    sampled_at, samples = _copy_samples(RunFolder(recipe.output_dir), step, folder)
    averaged = recipe.train.ema is not None  # validation samples the average, whichever weights are exported
    name = source.folder.resolve().name
    base = link(source.path, f"https://huggingface.co/{source.path}") if source.revision else code(name)
    kind = "A LoRA"
    if whole:
        kind = "A full finetune" if recipe.lora is None else "A LoRA merged into a copy"
    sections = [
        f"# {plain(recipe.output_dir.resolve().name)}",
        f"{kind} of {base}, trained with reeltune.",
        _table(recipe, family, step, ema),
        "## Licence",
        _licence_text(licence),
    ]
    if family.licence:
        sections.append(f"{family.licence.note} See {link('the terms', family.licence.link)}.")
    if triggers:
        sections += ["## Trigger words", f"Training captions began with {', '.join(map(code, triggers))}."]
    if samples:
        sections += ["## Samples", _samples_text(sampled_at, averaged=averaged, ema=ema)]
        sections += ["\n".join(f"- {link(Path(file).name, file)}: {code(text)}" for file, text in samples.items())]
    if samples and (helpers := _sample_helpers(RunFolder(recipe.output_dir), sampled_at)):
        sections += [f"They were made with {_helpers_text(helpers)} on top, which this export does not hold."]
    if recipe.objective.chunks:
        sections += ["## Chunks", _chunks_text(recipe.objective.chunks)]
    if family.student:
        sections += ["## Few steps", _student_text(family.student)]
    if format == "comfyui":
        sections += ["## Use in ComfyUI", _comfyui_text(family)]
    prompt = " ".join([*triggers[:1], "your prompt"])
    if causal := recipe.objective.causal:
        sections += ["## Use as it was trained", _causal_text(causal)]
        if format != "comfyui":
            sections += [f"```python\n{rollout_snippet(recipe, family, prompt, whole=whole)}\n```"]
    elif in_diffusers:
        program = snippet(folder, recipe, family, prompt, whole=whole)
        sections += ["## Use in diffusers", f"```python\n{program}\n```"]
    # The Hub shows a widget's videos as this model's own, with no room for a label.
    front = _front_matter(family, whole, triggers, samples if averaged == ema else {}) | licence
    head = yaml.safe_dump(front, sort_keys=False, allow_unicode=True)
    write_text(folder / CARD_FILE, f"---\n{head}---\n\n" + "\n\n".join(sections) + "\n")


def trigger_words(data: DataSettings) -> list[str]:
    """A source that is preserved teaches nothing, so its prefix triggers nothing."""
    prefixes = (source.caption_prefix.strip(" ,") for source in data.sources if source.role != "preserve")
    return list(dict.fromkeys(filter(None, prefixes)))


def _copy_samples(run: RunFolder, step: int, folder: Path) -> tuple[int, dict[str, str]]:
    """The step of the last samples of trained weights, up to `step`, and each one's prompt by its file in `folder`."""
    sampled = [number for number in steps_in(run.samples) if 0 < number <= step and run.sample_videos(number)]
    if not sampled:
        return 0, {}
    logged = (sample for line in run.validation for sample in line.get("samples", ()))
    prompts = {sample.get("file"): sample["prompt"] for sample in logged}
    (folder / _SAMPLES).mkdir()
    samples = {}
    for video in run.sample_videos(sampled[-1]):
        shutil.copyfile(video, folder / _SAMPLES / video.name)
        samples[f"{_SAMPLES}/{video.name}"] = prompts.get(video.relative_to(run.path).as_posix(), video.stem)
    return sampled[-1], samples


def _sample_helpers(run: RunFolder, step: int) -> list[HelperSettings]:
    """Those of that step's samples, whatever the recipe has now."""
    logged = (one for line in run.validation if line["step"] == step for one in line.get("helpers", ()))
    return list(map(HelperSettings.model_validate, logged))


def _samples_text(step: int, *, averaged: bool, ema: bool) -> str:
    text = f"Generated during training, at step {step}"
    if not averaged:
        return f"{text}."
    text += ", with the moving average (EMA) of the weights"
    if ema:
        return f"{text}, which this export holds."
    return (
        f"{text}. This export holds the weights themselves, so its videos will differ. "
        "`finetune export RUN_DIR --ema` exports the average."
    )


def _causal_text(causal: CausalSettings) -> str:
    before = "all" if causal.context is None else f"up to {causal.context}"
    return (
        f"This model is causal: it generates {counted(causal.frames, 'latent frame')} at a time, given {before} before "
        "them, to any length. A stock pipeline loads its weights, but lets every frame see every other, which the "
        "model has not been trained for. reeltune runs its export for diffusers with a KV cache."
    )


def _chunks_text(chunks: ChunkSettings) -> str:
    return (
        f"This model was trained to generate chunk by chunk: {counted(chunks.frames, 'latent frame')} at a time, given "
        f"up to {chunks.context} before them. A stock pipeline denoises all frames at once, so ask it for one chunk "
        "only. `finetune sample RUN_DIR --prompt TEXT --frames N` rolls out a video of any length."
    )


def _student_text(student: Student) -> str:
    return (
        f"This model is distilled. It samples in {counted(student.steps, 'step')} without guidance (CFG 1), and its "
        "prediction is noised afresh after each, as an LCM sampler does it. The steps are evenly spaced, and then "
        f"shifted by {student.shift:g}. The folder `scheduler` has the settings that make diffusers do so."
    )


def _front_matter(family: Family, whole: bool, triggers: list[str], samples: dict[str, str]) -> dict[str, Any]:
    output = "image" if family.geometry.max_frames == 1 else "video"
    front: dict[str, Any] = {
        "library_name": "diffusers",
        "pipeline_tag": f"{'text' if family.task == 't2v' else 'image'}-to-{output}",
        "tags": ["reeltune"] if whole else ["reeltune", "lora"],
    }
    if family.source.revision:  # The Hub rejects a base model that is not one of its ids.
        front |= {"base_model": family.source.path, "base_model_relation": "finetune" if whole else "adapter"}
    if triggers:
        front["instance_prompt"] = triggers[0]
    if samples:
        front["widget"] = [{"text": prompt, "output": {"url": file}} for file, prompt in samples.items()]
    return front


def _table(recipe: Recipe, family: Family, step: int, ema: bool) -> str:
    rows = {"Step": f"{step} (moving average of the weights)" if ema else str(step)}
    if recipe.method.name != "finetune":
        rows["Method"] = plain(recipe.method.name)
    if recipe.lora:
        rows["Rank"] = f"{recipe.lora.rank}; strength 1.0 is the trained strength"
    if recipe.objective.guided:
        rows["Built-in guidance"] = f"kept, at a scale of {recipe.objective.guidance:g}"
    if helpers := recipe.model.helpers.training:
        rows["Trained through"] = f"{_helpers_text(helpers)}, which this export neither holds nor needs"
    rows["Optimizer"] = plain(recipe.optimizer.name)
    if recipe.optimizer.lr:
        rows["Learning rate"] = f"{recipe.optimizer.lr:g}, {recipe.optimizer.schedule}"
    if recipe.data.fps:
        rows["Frames per second"] = f"{recipe.data.fps:g}"
    if family.audio:
        rows["Sound"] = "trained with the picture" if family.trains_audio else "not trained"
    for name, file in recipe.model.files.items():
        rows[f"Base weights of `{name}`"] = code(Path(file).name)
    return table("Training", rows)


def _helpers_text(helpers: list[HelperSettings]) -> str:
    """Of a local path, only the last name."""
    names = (Path(one.path).name if Path(one.path).is_absolute() else one.path for one in helpers)
    return " and ".join(f"{code(name)} at strength {one.strength:g}" for name, one in zip(names, helpers, strict=True))


def _licence_text(licence: dict[str, str]) -> str:
    if not licence:
        return "No licence could be read from the base model's card. Check its terms before you share or use this."
    name = licence.get("license_name", licence["license"])
    stated = link(name, licence["license_link"]) if "license_link" in licence else code(name)
    return f"The base model's card states its licence as {stated}. Its terms may also apply to these weights."


def _comfyui_text(family: Family) -> str:
    files = " and ".join(code(Path(denoiser.label or "", LORA_FILE).as_posix()) for denoiser in family.denoisers)
    each = " Each goes on the expert that its folder names." if family.denoisers[0].label else ""
    facts = " and ".join(f"{code(key)} {code(value)}" for key, value in family.lora_metadata().items())
    needs = f" It was trained with {facts}, and needs the same." if facts else ""
    return f"Copy {files} into `models/loras`, under any name, and load with the LoraLoaderModelOnly node.{each}{needs}"


def _read_licence(source: ModelSource) -> dict[str, str]:
    """`license`, `license_name` and `license_link`, as far as the card has them. Empty if there is no card to read."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.repocard import metadata_load

    card = source.folder / CARD_FILE
    try:
        if source.revision and not card.is_file():
            card = Path(hf_hub_download(source.path, card.name, revision=source.revision))
        stated = metadata_load(card) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    if isinstance(stated.get("license"), list):
        stated["license"] = ", ".join(map(str, stated["license"]))
    licence = {key: str(stated[key]) for key in ("license", "license_name", "license_link") if stated.get(key)}
    if "license_link" in licence and not licence["license_link"].lower().startswith(("https://", "http://")):
        # A file of the base model's repository, which the export does not have.
        file = licence.pop("license_link")
        if source.revision:
            licence["license_link"] = f"https://huggingface.co/{source.path}/blob/{source.revision}/{file}"
    return licence if "license" in licence else {}


# Words joined by single marks. Nothing in these is markup, and no renderer takes them for a link.
_HARMLESS = re.compile(r"(?!.*www\.)[^\W_]+([ ./_-][^\W_]+)*", re.IGNORECASE)


def code(text: str) -> str:
    """On one line, between more backticks than it holds in a row."""
    text = " ".join(text.encode(errors="backslashreplace").decode().split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def plain(text: str) -> str:
    """In the type of its surroundings if that is safe, and else as code."""
    return text if _HARMLESS.fullmatch(text) else code(text)


def link(text: str, address: str) -> str:
    return f"[{plain(text)}]({quote(address, safe=':/?=&%#+@', errors='surrogateescape')})"


def table(title: str, rows: dict[str, str]) -> str:
    """A bar ends a cell even inside code."""
    lines = (" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows.items())
    return "\n".join([f"| {title} | |", "|---|---|", *(f"| {line} |" for line in lines)])
