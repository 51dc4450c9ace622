"""Speed and memory, as ratios to a peer in one run."""

import sys
from pathlib import Path

# For a checkout that is not installed. An installed copy has the kernel, and wins.
sys.path.append(str(Path(__file__).parents[1] / "src"))
