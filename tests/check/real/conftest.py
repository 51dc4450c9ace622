"""These cases need the extra `cases`, and their truths hold for the pinned versions."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("numpyro") else ["*.py"]
