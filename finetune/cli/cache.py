"""Encode a recipe's clips and captions, without training. It continues where it was interrupted."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from finetune.cli.arguments import add_recipe_arguments, load_recipe
from finetune.config.training import ParallelSettings
from finetune.engine.interrupts import signals_raise


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser)


def run(args: Namespace) -> None:
    # Nothing is split while encoding, so one process can cache for a recipe that needs many to train.
    recipe = load_recipe(args)
    recipe.parallel = ParallelSettings()
    with signals_raise(), ExitStack() as stack:
        from finetune.artifacts.run_folder import RunFolder
        from finetune.engine.resume import StoredRun, resolve_run
        from finetune.engine.start import fill_cache, join_launch, survey_data
        from finetune.engine.summary import warn_about_data
        from finetune.families.downloads import check_download
        from finetune.parallel.runtime import leave_launch

        recipe, runtime = join_launch(recipe, stack)
        stored = runtime.comm.first(lambda: StoredRun.read(RunFolder(recipe.output_dir)))
        recipe, family = resolve_run(recipe, stored)
        found = survey_data(recipe, family, runtime, stored)
        runtime.comm.each(lambda: check_download(recipe, family, training=False))
        cache = fill_cache(recipe, family, runtime, found)
        if runtime.is_main:
            warn_about_data(cache, family)
            samples = len(cache.survey.samples) + len(cache.survey.holdout)
            print(f"{samples:,} samples are ready in {recipe.cache_dir}. Encoded now: {cache.encoded}.")
    leave_launch()
