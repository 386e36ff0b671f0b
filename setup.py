"""Packaging. The metadata is in setup.cfg; only the package list needs code."""

from setuptools import find_packages, setup

# These folders stay at the top of the repository, where people look for them, and ship inside the package.
BUNDLED = {"finetune.recipes": "recipes", "finetune.accelerate_configs": "accelerate_configs"}

setup(packages=[*find_packages(include=["finetune", "finetune.*"]), *BUNDLED], package_dir=BUNDLED)
