"""The figures as text."""

from typing import Any

LEGEND = """\
stock: diffusers and peft with gradient checkpointing, and text as short as ours. compiled: the same, compiled.
full, attention, none, auto: Trainer.step, {ours}, with that `train.activation_checkpointing`.
offloaded: `attention` with `memory.offload_activations`. 24gb: the settings of the 24 GB recipe, planned for 21 GB.
spread: slowest less fastest, over the median. peak: tensor memory above what stays between steps.
matmul: necessary FLOP/s (no recomputation, no text padding) over a plain matmul's. outside: of forward and backward."""
PROFILED = "The first timed step of each contender runs under the profiler, which is how a CPU's memory is measured."
WIDENED = "This CPU has no bf16 kernels: for all contenders, matmuls, attention and convolutions run in fp32 and round."

_COLUMNS = {
    "median_seconds": ("seconds", "{:.3f}".format),
    "spread": ("spread", "{:.1%}".format),
    "speed_to_stock": ("vs stock", "{:.2f}x".format),
    "speed_to_compiled": ("vs compiled", "{:.2f}x".format),
    "peak_bytes": ("peak MB", lambda size: f"{size / 1e6:.1f}"),
    "peak_to_stock": ("vs stock", "{:.2f}x".format),
    "matmul_share": ("matmul", "{:.1%}".format),
    "outside_share": ("outside", "{:.2%}".format),
}


def table(name: str, result: dict[str, Any]) -> str:
    lines = [
        f"\n{name}: {result['tokens']:,} tokens, text {result['caption_tokens']} of {result['text_length']}, "
        f"{result['necessary_flops'] / 1e9:,.1f} necessary GFLOP, matmul at {result['matmul_rate'] / 1e9:,.0f} GFLOP/s",
        " " * 10 + "".join(f"{title:>12}" for title, _ in _COLUMNS.values()),
    ]
    for contender, figures in result["contenders"].items():
        cells = (show(figures[key]) if key in figures else "-" for key, (_, show) in _COLUMNS.items())
        lines.append(f"{contender:10}" + "".join(f"{cell:>12}" for cell in cells))
    for contender, figures in result["contenders"].items():
        if not (operators := figures["operators"]):
            continue
        lines.append(f"{contender}, by self time:")
        for operator, seconds in list(operators.items())[:15]:
            lines.append(f"{seconds:10.3f} s {seconds / sum(operators.values()):6.1%}  {operator[:90]}")
    return "\n".join(lines)
