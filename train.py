"""`python train.py ...` is `detlab train ...`."""

import sys

from detlab.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
