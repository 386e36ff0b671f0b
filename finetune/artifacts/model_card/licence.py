"""The base model's licence, as its own card states it."""

from pathlib import Path

import yaml

from finetune.weights.source import ModelSource


def read_licence(source: ModelSource) -> dict[str, str]:
    """`license`, `license_name` and `license_link`, as far as the card has them. Empty if there is no card to read."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.repocard import metadata_load

    card = source.folder / "README.md"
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
        link = licence.pop("license_link")
        if source.revision:
            licence["license_link"] = f"https://huggingface.co/{source.path}/blob/{source.revision}/{link}"
    return licence if "license" in licence else {}
