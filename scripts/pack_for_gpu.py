"""Download the wheels that a GPU machine with no network lacks. `make gpu-pack` runs this.

Such a machine is taken to have torch, transformers and the usual scientific libraries, as cloud images do.
"""

import argparse
import configparser
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "wheelhouse"

# What these need is torch and its like, which must stay the machine's own.
ALONE = ("accelerate", "diffusers", "peft")
WITH_DEPENDENCIES = (
    *("av", "charset_normalizer", "ftfy", "pydantic"),
    "importlib_metadata",  # for diffusers
    *("hypothesis", "pytest", "pytest-timeout", "pytest-xdist"),
)
NEWEST_GLIBC = 35  # 2.35, as in Ubuntu 22.04


def bounded(names: list[str]) -> list[str]:
    """Each name with the bounds that setup.cfg gives it."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    stated = "\n".join([config["options"]["install_requires"], *config["options.extras_require"].values()]).split()
    requirements = {re.split("[<>=!~]", line)[0]: line for line in stated}
    return [requirements.get(name, name) for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version of Python")
    parser.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` prints it")
    parser.add_argument("extras", nargs="*", help="more packages, without their dependencies, such as bitsandbytes")
    options = parser.parse_args()
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, NEWEST_GLIBC + 1))]
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
        download += [f"--python-version={options.python}", *(f"--platform={one}_{options.machine}" for one in systems)]
        for arguments in (["--no-deps", *bounded([*ALONE, *options.extras])], bounded([*WITH_DEPENDENCIES])):
            if subprocess.run([*download, *arguments]).returncode:
                sys.exit(f"pip could not download the wheels; its reason is above. {WHEELS} is as it was.")
        # Two versions of one package would stop the install.
        for old in WHEELS.glob("*.whl"):
            old.unlink()
        WHEELS.mkdir(exist_ok=True)
        sizes = [Path(shutil.copy(wheel, WHEELS)).stat().st_size for wheel in Path(folder).glob("*.whl")]
    print(f"Packed {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB, for Python {options.python} in {WHEELS}.")
    print("Copy the repository with that folder, and run there: python3 scripts/check_on_gpu.py")


if __name__ == "__main__":
    main()
