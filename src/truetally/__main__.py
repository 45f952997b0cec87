"""`python -m truetally`."""

import sys

from truetally.cli import main

if __name__ == "__main__":
    sys.exit(main())
