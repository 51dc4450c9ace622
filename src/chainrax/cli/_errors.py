"""The error that ends the command with one line and status 2."""


class UsageError(Exception):
    """The command line, or something that it names, cannot be used."""
