"""Examples. Each is a script: `python examples/l2_rule.py`."""
