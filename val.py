"""`python val.py ...` is `detlab val ...`."""

import sys

from detlab.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["val", *sys.argv[1:]]))
