"""Routes: the experts that each token was sent to. A pass may be given them, and then replays them.

A token's routes are one flat row R, with the K experts of each layer that has any. Each takes one byte, or two
beyond 256 experts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ROUTES = "routes"  # the name by which a rematerialised layer keeps them, so that its two passes agree


class Routing(NamedTuple):
    """What a pass is told of its tokens."""

    is_real_BT: Any  # padding goes to no expert
    is_given_BT: Any = None
    given_BTR: Any = None

    def in_layer(self, place: Any, chosen: int) -> "Routing":
        """The part for one of the layers that have experts."""
        if self.given_BTR is None:
            return self
        return self._replace(given_BTR=jax.lax.dynamic_slice_in_dim(self.given_BTR, place * chosen, chosen, axis=2))

    def taken(self, live_BTR: jax.Array) -> jax.Array:
        """The routes that are given, and elsewhere the router's own."""
        return live_BTR if self.given_BTR is None else jnp.where(self.is_given_BT[..., None], self.given_BTR, live_BTR)


class RouteCounts(NamedTuple):
    """These add up over passes."""

    replayed: Any  # routings, each of one token in one layer
    changed: Any  # those of them for which the router would now choose other experts
    load_LE: Any  # the tokens of each expert


class RouteShape(NamedTuple):
    layers: int
    chosen: int
    experts: int

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.experts - 1)

    @property
    def width(self) -> int:
        return self.layers * self.chosen

    def zeros(self, *tokens: int) -> np.ndarray:
        return np.zeros((*tokens, self.width), self.dtype)

    def counts(self, routing: Routing, live_BTR: jax.Array, is_counted_BT: jax.Array) -> RouteCounts:
        """The counts of some tokens of a pass, from the routers' own choices."""
        is_replayed_BT = is_counted_BT & (False if routing.is_given_BT is None else routing.is_given_BT)
        live_BTLK = live_BTR.reshape(*live_BTR.shape[:2], self.layers, self.chosen)
        taken_BTLK = routing.taken(live_BTR).reshape(live_BTLK.shape)
        is_kept_BTL = (taken_BTLK[..., None] == live_BTLK[..., None, :]).any(-1).all(-1)
        is_to_BTLKE = taken_BTLK[..., None] == jnp.arange(self.experts, dtype=self.dtype)
        return RouteCounts(
            replayed=self.layers * is_replayed_BT.sum(dtype=float),
            changed=(~is_kept_BTL & is_replayed_BT[..., None]).sum(dtype=float),
            load_LE=(is_to_BTLKE & is_counted_BT[:, :, None, None, None]).sum((0, 1, 3), dtype=float),
        )
