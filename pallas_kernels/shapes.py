"""A kernel reads wherever its arguments' shapes lead it, so none may broadcast."""

from jax import Array


def check_shapes(leader: str, **arguments: tuple[Array | None, tuple[int, ...]]) -> None:
    """Each argument comes with the shape that it needs. `leader` names the one that those follow from."""
    for name, (array, expected) in arguments.items():
        if array is not None and array.shape != expected:
            raise ValueError(f"{name} has shape {array.shape}, but {leader} needs {expected}")
