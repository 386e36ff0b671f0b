"""Arguments that several commands share."""

from argparse import ArgumentParser, Namespace

from finetune.config.recipe import Recipe


def add_recipe_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--recipe", required=True, metavar="R", help="a YAML file, or a name from `finetune recipes`")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.steps=100")


def load_recipe(args: Namespace) -> Recipe:
    return Recipe.load(args.recipe, args.overrides)
