"""`accelerate launch finetune/train.py --recipe R`, or `accelerate launch -m finetune.train --recipe R`."""

import os
import sys

if __name__ == "__main__":
    # Run as a script, this file's folder leads the path. There `finetune` cannot be imported from a bare clone,
    # and its children would shadow other packages.
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [os.path.dirname(here) if os.path.realpath(entry) == here else entry for entry in sys.path]

    from finetune.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
