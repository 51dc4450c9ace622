"""`python -m chainrax`."""

import sys

from chainrax.cli import main

if __name__ == "__main__":
    sys.exit(main())
