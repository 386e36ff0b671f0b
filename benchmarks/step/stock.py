"""The baseline: a step as diffusers' training scripts make it. Of `finetune` it takes only shapes and settings."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from torch import Tensor, nn

from benchmarks.step.cases import Case, recipe_of
from finetune.engine.resolve import resolve
from finetune.models.fast_path import text_length
from finetune.models.meta import DTYPES


class Work:
    """A case as a stock model sees it. Its text is cut as short as ours, which stock scripts do not do."""

    def __init__(self, case: Case, folder: Path) -> None:
        self.case = case
        self.recipe, family = resolve(recipe_of(case, folder, "stock"))
        self.family, self.dtype = family, DTYPES[case.precision]
        self.model_class = family.source.component_class("transformer")
        self.path = folder / "model" / "transformer"
        size = family.geometry.latent_size(case.size)
        self.latents = (1, case.channels, *size)
        self.tokens = family.geometry.tokens(size)
        self.words = family.count_tokens(case.caption)
        self.text_length = min(text_length(self.words), family.text_length)

    def adapt(self, model: Any) -> None:
        if (lora := self.recipe.lora) is None:
            return
        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        targets = [name for name in linear if any(fnmatchcase(name, pattern) for pattern in lora.targets)]
        model.requires_grad_(False)
        model.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.rank, target_modules="|".join(targets)))
        cast_training_params(model, torch.float32)

    def draw(self, dtype: torch.dtype) -> tuple[dict[str, Any], Tensor]:
        """The model's arguments and its target."""
        case, (frames, height, width) = self.case, self.latents[2:]
        clean, noise = torch.randn(self.latents), torch.randn(self.latents)
        levels = torch.rand(1, frames if case.per_token else 1)
        noisy, target = clean.lerp(noise, levels.view(1, 1, -1, 1, 1)), noise - clean
        timestep = 1000 * (levels.repeat_interleave(self.tokens // frames, 1) if case.per_token else levels[0])
        mask = (torch.arange(self.text_length) < self.words)[None]
        text = torch.randn(1, self.text_length, case.text_width) * mask[..., None]
        others: dict[str, Any] = {}
        if case.variant == "ltx-t2v":
            noisy, target = (tensor.flatten(2).transpose(1, 2) for tensor in (noisy, target))
            others = {"encoder_attention_mask": mask, "num_frames": frames, "height": height, "width": width}
        elif case.variant == "hunyuan-video":
            pooled = torch.randn(1, case.transformer["pooled_projection_dim"]).to(dtype)
            others = {"encoder_attention_mask": mask, "pooled_projections": pooled, "guidance": torch.full([1], 1e3)}
        shared = {"hidden_states": noisy.to(dtype), "timestep": timestep, "encoder_hidden_states": text.to(dtype)}
        return shared | others, target


class Stock:
    def __init__(self, case: Case, folder: Path, device: torch.device, *, compiled: bool) -> None:
        self.work, self.device = Work(case, folder), device
        dtype = self.work.dtype if case.rank else torch.float32
        self.model = self.work.model_class.from_pretrained(self.work.path, torch_dtype=dtype).to(device).train()
        self.work.adapt(self.model)
        self.model.enable_gradient_checkpointing()
        if compiled:
            self.model.compile_repeated_blocks()
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=self.work.recipe.optimizer.lr)
        # Drawn once and for free, as if by a perfect loader. Ours is drawn on a thread, where a CPU's is not counted.
        self.arguments, self.target = self.work.draw(self.work.dtype)

    def step(self) -> dict[str, float]:
        arguments = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in self.arguments.items()}
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.work.dtype != torch.float32):
            prediction = self.model(**arguments, return_dict=False)[0]
        loss = F.mse_loss(prediction.float(), self.target.to(self.device))
        loss.backward()
        nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss.item()}

    def close(self) -> None:
        pass
