"""How Wan's transformer is shared among ranks."""

from typing import Any

from finetune.core.splits import ContextSplit, PipelineSplit, TensorSplit
from finetune.families.wan import forward


def context_split(model: Any) -> ContextSplit:
    return ContextSplit(plan=model._cp_plan, heads=model.config.num_attention_heads)


def tensor_split(model: Any) -> TensorSplit:
    def inside_blocks(*names: str, image: str | None = None) -> tuple[str, ...]:
        with_image = image and model.config.added_kv_proj_dim is not None
        return tuple(f"blocks.*.{name}" for name in (*names, *([f"attn2.{image}"] if with_image else [])))

    return TensorSplit(
        columns=inside_blocks("attn?.to_v", "ffn.net.0.proj", image="add_v_proj"),
        rows=inside_blocks("attn?.to_out.0", "ffn.net.2"),
        gathered=inside_blocks("attn?.to_q", "attn?.to_k", image="add_k_proj"),
        scattered=inside_blocks("attn?.norm_q", "attn?.norm_k", image="norm_added_k"),
        attention=inside_blocks("attn1", "attn2"),
    )


def pipeline_split() -> PipelineSplit:
    return PipelineSplit(
        blocks="blocks",
        first=("patch_embedding", "condition_embedder"),
        last=("norm_out", "proj_out", "scale_shift_table"),
        enter=forward.enter,
        run=forward.run,
        leave=forward.leave,
    )
