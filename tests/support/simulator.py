"""A simulated CUDA device, on which the `gpu` tests run where there is no GPU. It is not part of the project.

FINETUNE_TEST_DEVICE names a module. Its `install()` gives a process the device, and its `races()` describes what
streams have touched out of order since the last call. Tests marked `hardware` are skipped on it.
"""

import importlib
import os
import sys

VARIABLE = "FINETUNE_TEST_DEVICE"


def installed():
    """The module that simulates this process's CUDA device, or None."""
    if "torch" not in sys.modules:
        return None
    home = sys.modules["torch"].cuda.Stream.__module__.partition(".")[0]
    return None if home == "torch" else sys.modules[home]


def install():
    """Give this process the device that the environment names, and have the processes it starts name the same."""
    if module := installed():  # a pytest plugin was first
        os.environ[VARIABLE] = module.__name__
    elif name := os.environ.get(VARIABLE):
        import bitsandbytes  # noqa: F401  It looks for its CUDA library if it finds a device.

        importlib.import_module(name).install()


def races():
    return module.races() if (module := installed()) else ""
