"""What `save` writes and `load` checks."""
