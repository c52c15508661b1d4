"""`python -m detlab` is `detlab`."""

import sys

from detlab.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
