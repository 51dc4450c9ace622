"""The `chainrax` command."""

from chainrax.cli._main import main

__all__ = ["main"]
