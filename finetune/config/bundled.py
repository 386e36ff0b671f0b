"""The recipes and Accelerate configs that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def _files(folder: str) -> dict[str, Path]:
    # Inside the package in a wheel; beside it in a clone or an editable install.
    home = _PACKAGE / folder if (_PACKAGE / folder).is_dir() else _PACKAGE.parent / folder
    return {path.stem: path for path in sorted(home.glob("*.yaml"))}


def bundled_recipes() -> dict[str, Path]:
    return _files("recipes")


def bundled_launch_configs() -> dict[str, Path]:
    return _files("accelerate_configs")
