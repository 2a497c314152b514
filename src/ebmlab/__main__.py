"""Run the `ebmlab` command for `python -m ebmlab`."""

import sys

from ebmlab.cli import main

if __name__ == "__main__":
    sys.exit(main())
