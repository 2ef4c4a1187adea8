"""Explicit checkpoint keys for the named tuples of a training state."""

from collections.abc import Callable
from typing import Any

import jax


def register_stored_keys[Class: type](**stored_keys: str) -> Callable[[Class], Class]:
    """Returns a class decorator that fixes the pytree key of each field of a `NamedTuple`.

    A checkpoint names each array by its pytree path. With fixed keys, renaming a field leaves the
    checkpoint format unchanged.

    Args:
        **stored_keys: The stored key of each field, in field order. Never change a released key.

    Returns:
        The decorator. It raises `TypeError` unless the keywords are exactly the class's fields.
    """
    path_keys = [jax.tree_util.GetAttrKey(key) for key in stored_keys.values()]

    def register_class(cls: Any) -> Any:
        if cls._fields != tuple(stored_keys):
            raise TypeError(
                f"{cls.__name__} has the fields {cls._fields}, "
                f"but stored keys were given for {tuple(stored_keys)}."
            )
        jax.tree_util.register_pytree_with_keys(
            cls,
            flatten_with_keys=lambda node: (list(zip(path_keys, node, strict=True)), None),
            unflatten_func=lambda _, children: cls(*children),
            flatten_func=lambda node: (tuple(node), None),
        )
        return cls

    return register_class
