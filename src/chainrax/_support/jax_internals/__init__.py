"""All use of JAX's unstable interfaces, apart from the definitions of primitives.

When a new JAX breaks chainrax, this is the folder to open.
"""
