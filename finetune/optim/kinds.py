"""The optimizers that a recipe can name."""

from collections.abc import Collection
from importlib.util import find_spec

from finetune.config.training import OptimizerSettings
from finetune.errors import UserError
from finetune.parallel.layout import Layout


def default_lr(settings: OptimizerSettings, *, lora: bool) -> float:
    return 1e-4 if lora else 1e-5


def state_bytes(settings: OptimizerSettings) -> float:
    """For each trained number. 8-bit codes have a scale for each block."""
    return {"adamw": 8.0, "adamw8bit": 2.04}[settings.name]


def check_optimizer(settings: OptimizerSettings, layout: Layout, names: Collection[str]) -> None:
    """Every layout works, so only the library can be missing."""
    if settings.name == "adamw8bit" and find_spec("bitsandbytes") is None:
        raise UserError(
            "`optimizer.name: adamw8bit` needs bitsandbytes. Run `pip install bitsandbytes`, or use `adamw`."
        )
