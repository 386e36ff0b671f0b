"""One case: the contenders take turns, so that a machine's drift touches all alike."""

from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.step import worker
from benchmarks.step.cases import Case, write_case
from benchmarks.step.stock import Work, useful_flops


def contest(
    case: Case, folder: Path, pools: Mapping[str, Executor], *, rounds: int, compile_ours: bool, profile: bool
) -> dict[str, Any]:
    """`pools` has one worker for each contender."""

    def ask(name: str, *request: Any) -> Any:
        return pools[name].submit(worker.ask, name, *request).result()

    write_case(case, folder)
    work, flops = Work(case, folder), useful_flops(case, folder)
    names, rates = list(pools), []
    steps: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    try:
        # Nothing here is timed, so they load, compile and warm up side by side.
        starting = {name: pools[name].submit(worker.begin, name, case, folder, compile_ours) for name in names}
        started = {name: future.result() for name, future in starting.items()}
        if unlike := [name for name in names if started[name]["work"] != started[names[0]]["work"]]:
            raise RuntimeError(f"`{unlike[0]}` and `{names[0]}` differ in their input or in what they train.")
        for index in range(rounds):
            rates.append(ask(names[0], "matmul_rate"))
            for name in names[index % len(names) :] + names[: index % len(names)]:
                steps[name].append(ask(name, "step", index == 0))
        operators = ask("ours", "operators") if profile and "ours" in names else None
    finally:
        for future in [pools[name].submit(worker.end, name) for name in names]:
            future.exception()
    figures = {name: started[name] | _figures(steps[name], flops / max(rates)) for name in names}
    for own in figures.values():
        for baseline in {"stock", "compiled"} & figures.keys():
            own[f"speed_to_{baseline}"] = figures[baseline]["median_seconds"] / own["median_seconds"]
        if "stock" in figures:
            own["peak_to_stock"] = own["peak_bytes"] / figures["stock"]["peak_bytes"]
    facts = {"tokens": work.tokens, "caption_tokens": work.words, "text_length": work.text_length}
    return facts | {"useful_flops": flops, "matmul_rate": max(rates), "contenders": figures, "operators": operators}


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
