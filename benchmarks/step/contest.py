"""One case: where they fit, the contenders take turns, so that a machine's drift touches all alike."""

from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.flops import necessary_flops
from benchmarks.step import worker
from benchmarks.step.cases import Case, write_case
from benchmarks.step.stock import Work


def contest(
    case: Case, folder: Path, pools: Mapping[str, Executor], *, rounds: int, compile_ours: bool, profile: bool
) -> dict[str, Any]:
    """`pools` has one worker for each contender."""
    write_case(case, folder)
    work, figures, rates = Work(case, folder), {}, []
    for names in [list(pools)] if case.together else [[name] for name in pools]:
        try:
            # Nothing here is timed, so they load, compile and warm up side by side.
            starting = {name: pools[name].submit(worker.begin, name, case, folder, compile_ours) for name in names}
            figures |= {name: future.result() | {"steps": []} for name, future in starting.items()}
            first, *others = figures
            if unlike := [name for name in others if figures[name]["work"] != figures[first]["work"]]:
                raise RuntimeError(f"`{unlike[0]}` and `{first}` differ in their input or in what they train.")
            for index in range(rounds):
                rates.append(_ask(pools, names[0], "matmul_rate"))
                for name in names[index % len(names) :] + names[: index % len(names)]:
                    figures[name]["steps"].append(_ask(pools, name, "step", index == 0))
            for name in names:
                figures[name]["operators"] = _ask(pools, name, "operators") if profile and name in worker.OURS else None
        finally:
            for future in [pools[name].submit(worker.end, name) for name in names]:
                future.exception()
    flops = necessary_flops(case, folder).total
    for own in figures.values():
        own |= _figures(own.pop("steps"), flops / max(rates))
    for own in figures.values():
        for baseline in {"stock", "compiled"} & figures.keys():
            own[f"speed_to_{baseline}"] = figures[baseline]["median_seconds"] / own["median_seconds"]
        if "stock" in figures:
            own["peak_to_stock"] = own["peak_bytes"] / figures["stock"]["peak_bytes"]
    facts = {"tokens": work.tokens, "caption_tokens": work.words, "text_length": work.text_length}
    return facts | {"necessary_flops": flops, "matmul_rate": max(rates), "contenders": figures}


def _ask(pools: Mapping[str, Executor], name: str, *request: Any) -> Any:
    return pools[name].submit(worker.ask, name, *request).result()


def _figures(steps: list[dict[str, float]], ideal_seconds: float) -> dict[str, Any]:
    seconds = [step["seconds"] for step in steps]
    figures = {
        "seconds": seconds,
        "median_seconds": median(seconds),
        "peak_bytes": steps[0]["peak_bytes"],
        "matmul_share": ideal_seconds / median(seconds),
    }
    if len(steps) > 1:
        figures["spread"] = (max(seconds) - min(seconds)) / median(seconds)
    if "model_seconds" in steps[0]:
        figures["outside_share"] = median(1 - step["model_seconds"] / step["seconds"] for step in steps)
    return figures
