"""Access, inside a training step, to a memory bank that is sharded across all devices."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

AXIS = "devices"  # The name of the `pmap` axis.


def get_device_index() -> Array | int:
    """Returns this device's index, inside a training step. It is static if there is one device."""
    return lax.axis_index(AXIS) if lax.axis_size(AXIS) > 1 else 0


class Share(NamedTuple):
    """One device's shard of a memory bank: `size` consecutive slots.

    `take`, `sum`, `join` and `best` are collectives: all devices must call them for the same batch.
    """

    size: int
    """The number of slots on each device, including padding."""
    of: int | None = None
    """The number of slots in the whole bank; `None` if it is replicated, or outside a step."""

    @property
    def total(self) -> int:
        """The number of slots in the whole bank."""
        return self.of or self.size

    def slots(self) -> Array:
        """Returns the `(size,)` global indices of this shard. Indices >= `total` are padding."""
        return self._get_offset() + jnp.arange(self.size)

    def places(self, slots: Array) -> Array:
        """Maps global bank indices to indices into this device's shard.

        Args:
            slots: Global indices, of any shape.

        Returns:
            Local indices of the same shape. Other devices' indices map to `size`, which is out of
            bounds.
        """
        local_indices = slots - self._get_offset()
        is_local = (local_indices >= 0) & (local_indices < self.size) & (slots < self.total)
        return jnp.where(is_local, local_indices, self.size)

    def own(self, values: ArrayLike, fill: int) -> Array:
        """Selects this device's shard of a replicated vector.

        Args:
            values: `(total,)` one value per slot.
            fill: The value of padding slots.

        Returns:
            `(size,)` values.
        """
        return jnp.asarray(values).at[self.slots()].get(mode="fill", fill_value=fill)

    def take(self, rows: ArrayLike, slots: Array) -> Array:
        """Gathers rows of a sharded array from the devices that store them.

        Args:
            rows: `(size, d)` this device's shard.
            slots: `(m,)` global indices.

        Returns:
            `(m, d)` rows, equal on all devices.
        """
        return self.sum(jnp.asarray(rows).at[self.places(slots)].get(mode="fill", fill_value=0))

    def sum(self, values: Array) -> Array:
        """Returns the elementwise sum of `values` over all devices."""
        total: Array = lax.psum(values, AXIS) if self.of else values
        return total

    def join[Tree](self, columns: Tree) -> Tree:
        """Concatenates all devices' columns, in slot order.

        Args:
            columns: A pytree of `(m, k)` arrays.

        Returns:
            The same pytree, of `(m, devices * k)` arrays.
        """
        joined: Tree = lax.all_gather(columns, AXIS, axis=1, tiled=True) if self.of else columns
        return joined

    def best(self, scores: Array, values: Array, k: int) -> tuple[Array, Array]:
        """Selects each row's global top k from all devices' candidates.

        Args:
            scores: `(m, c)` scores of this device's candidates.
            values: `(m, c)` one value per candidate.
            k: The maximum number of candidates to keep.

        Returns:
            The `(m, k)` highest scores, and their `(m, k)` values.
        """
        scores, values = self.join((scores, values))
        top_scores, top_indices = lax.top_k(scores, min(k, scores.shape[1]))
        return top_scores, jnp.take_along_axis(values, top_indices, axis=1)

    def _get_offset(self) -> Array | int:
        return get_device_index() * self.size if self.of else 0
