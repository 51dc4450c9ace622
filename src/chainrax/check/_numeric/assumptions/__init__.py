"""The assumptions under which a rule that disagrees could still be right."""
