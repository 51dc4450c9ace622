"""Checking batches of images, which are `(N, *spatial, C)`."""

import jax


def spatial_rank(where: str, name: str, images: jax.Array) -> int:
    """The number of spatial axes."""
    if images.ndim < 3:
        raise ValueError(
            f"{where}: {name} must have shape (N, *spatial, C), but got shape "
            f"{images.shape}. Add a batch axis and a channel axis."
        )
    return images.ndim - 2


def check_batches(where: str, name: str, images: jax.Array, coords: jax.Array) -> int:
    """Check `(N, *spatial, C)` against `(N, *out, D)`, and return D."""
    rank = spatial_rank(where, "images", images)
    if (
        coords.ndim < 2
        or coords.shape[-1] != rank
        or coords.shape[0] != images.shape[0]
    ):
        raise ValueError(
            f"{where}: for images of shape {images.shape}, which are (N, *spatial, C), "
            f"{name} must have shape ({images.shape[0]}, ..., {rank}), but has shape "
            f"{coords.shape}. Channels and coordinates go last."
        )
    if 0 in images.shape[1:-1]:
        raise ValueError(f"{where}: images of shape {images.shape} have no samples.")
    return rank
