"""From a user's rule to the `custom_vjp` or `custom_jvp` that JAX runs."""
