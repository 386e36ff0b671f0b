"""`Trainer.generate`: one video from the weights as they are now."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from finetune.artifacts.sizes import run_sample_size
from finetune.core.batch import Tensors
from finetune.core.memory import free_memory
from finetune.core.pictures import Text
from finetune.engine.run import Run
from finetune.engine.sample_videos import generate_live, live_pipeline, watched_modules
from finetune.errors import UserError
from finetune.families.requests import Generated
from finetune.memory.out_of_memory import explaining
from finetune.parallel.gathering import all_ranks
from finetune.parallel.lockstep import Lockstep
from finetune.sampling.specs import VideoSpec, frame_rate
from finetune.sampling.video import Video, asked_spec

_OUT_OF_MEMORY = (
    "`generate` ran out of memory beside the training. Lower `frames`, `height` or `width`. A prompt among "
    "`validation.prompts` needs no text encoder."
)


def generate_video(run: Run, arguments: Mapping[str, Any], stop: Callable[[], bool], *, ema: bool) -> Video:
    """All ranks call, and each gets the video."""
    recipe, family, runtime = run.recipe, run.family, run.runtime
    if runtime.layout.pipeline > 1:
        raise UserError("No rank holds all the blocks under `parallel.pipeline`. Use `finetune sample` on the run.")
    if ema and not recipe.train.ema:
        raise UserError("This run keeps no moving average. Leave out `ema=True`, or set `train.ema`.")
    spec = asked_spec(arguments, recipe, family, run_sample_size(run.folder, recipe.data.buckets, family.geometry))
    all_ranks("trainer.generate", patient=True)
    try:
        with explaining(lambda _: _OUT_OF_MEMORY), run.state.averaged() if ema else nullcontext():
            made = _generate(run, spec, stop)
    finally:
        free_memory(runtime.device)
    return Video.of(made, frame_rate(recipe.data, family))


def _generate(run: Run, spec: VideoSpec, stop: Callable[[], bool]) -> Generated:
    recipe, family, comm = run.recipe, run.family, run.runtime.comm
    texts = comm.together(lambda: _encode_texts(run, spec.texts(family, recipe)))
    request = spec.request(texts.__getitem__, family, recipe)
    pipeline = comm.together(lambda: live_pipeline(run))
    work = partial(generate_live, run, pipeline, request)
    return comm.together(lambda: Lockstep(comm, stop).run(work, watched_modules(run, pipeline)))


def _encode_texts(run: Run, texts: list[Text]) -> dict[Text, Tensors]:
    """The text encoder is loaded only for what the cache lacks, and is gone before the VAE comes."""
    stored = {text: run.cache.text(text) for text in texts if run.cache.text_entry(text).exists()}
    if missing := [text for text in texts if text not in stored]:
        encode = run.family.text_encoder(run.runtime.device)
        stored |= dict(zip(missing, getattr(encode, "map", map)(encode, missing), strict=True))
        del encode
        free_memory(run.runtime.device)
    return {text: run.family.restore_text(tensors) for text, tensors in stored.items()}
