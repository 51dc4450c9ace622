"""What all sampling functions share, from a plan of the axes to JAX primitives."""
