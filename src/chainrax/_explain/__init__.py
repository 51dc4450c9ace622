"""`explain`, and what it reports."""
