"""Reads other trainers' LoRAs, and our own, at their true scale."""

from finetune.artifacts.lora_import.adapters import Adapters, read_adapters
from finetune.artifacts.lora_import.locate import locate
from finetune.artifacts.skeleton import skeleton, stock
from finetune.core.family import Denoiser, Family

__all__ = ["Adapters", "read_adapters", "read_lora"]


def read_lora(reference: str, family: Family, denoiser: Denoiser | str) -> Adapters:
    """The LoRA that `reference` (a file, a folder or a Hub id) holds for one of the family's denoisers.

    Returns:
        Each adapted module's A [r,in] and B [out,r] in fp32, such that its weight changes by B @ A.

    Raises:
        UserError: if any part of the LoRA would be left out, or does not fit the model.
    """
    if isinstance(denoiser, str):
        denoiser = next(item for item in family.denoisers if item.name == denoiser)
    path = locate(str(reference), denoiser.label, alone=len(family.denoisers) == 1)
    convert = getattr(stock(family).pipeline_class, "lora_state_dict", None)
    return read_adapters(path, skeleton(family, denoiser.name), convert)
