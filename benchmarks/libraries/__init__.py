"""Small programs on public JAX libraries, which the audit is scored on."""
