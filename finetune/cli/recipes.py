"""List the bundled recipes and Accelerate configs, or print one."""

import difflib
from argparse import ArgumentParser, Namespace

from finetune.config.bundled import bundled_launch_configs, bundled_recipes
from finetune.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="print this one")


def run(args: Namespace) -> None:
    groups = {"Recipes": bundled_recipes(), "Accelerate configs": bundled_launch_configs()}
    files = {name: path for group in groups.values() for name, path in group.items()}
    if args.name is None:
        width = max(map(len, files))
        for title, group in groups.items():
            print(f"{title}:")
            for name, path in group.items():
                print(f"  {name:<{width}}  {path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
    elif chosen := files.get(args.name.removesuffix(".yaml")):
        print(chosen.read_text(encoding="utf-8"), end="")
    else:
        nearest = difflib.get_close_matches(args.name, files, n=1, cutoff=0.0)[0]
        raise UserError(f"Nothing bundled is called {args.name}. Did you mean {nearest}?")
