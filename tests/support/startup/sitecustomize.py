"""With this folder on PYTHONPATH, every Python process gets the simulated device, and fails if its streams race."""

import atexit
import os
import sys

from tests.support import simulator


@atexit.register
def fail_on_races():
    if races := simulator.races():
        print(races, file=sys.stderr, flush=True)
        os._exit(1)


simulator.install()
