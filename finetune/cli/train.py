"""Train a recipe, or resume it from its last checkpoint."""

from argparse import ArgumentParser, Namespace

from finetune.cli.arguments import add_recipe_arguments, load_recipe
from finetune.engine.interrupts import signals_raise
from finetune.errors import STOPPED_STATUS


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser)


def run(args: Namespace) -> None:
    recipe = load_recipe(args)
    with signals_raise():
        from finetune.engine.trainer import Trainer
        from finetune.parallel.runtime import leave_launch

        with Trainer(recipe) as trainer:
            finished = trainer.fit()
    leave_launch()
    if not finished:
        raise SystemExit(STOPPED_STATUS)
