"""Finds which instruction's token each waiting instruction takes."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from vaikit.errors import MachineCodeError
from vaikit.isa.columns import Listing
from vaikit.isa.table import Engine


@dataclass(frozen=True)
class Channel:
    """A channel counts tokens from one engine to another.

    The n-th of `takes` takes the token of the n-th of `posts`.
    """

    source: Engine
    sink: Engine
    posts: np.ndarray
    takes: np.ndarray

    def first_starved(self) -> int | None:
        """Returns the first instruction that waits for a token which no earlier instruction posts."""
        starved = self.takes[np.searchsorted(self.posts, self.takes) <= np.arange(len(self.takes))]
        return int(starved[0]) if len(starved) else None


def token_channels(listing: Listing) -> list[Channel]:
    return [
        Channel(
            source,
            sink,
            posts=np.flatnonzero((listing.engines == source) & (listing.dpdby >> sink & 1 == 1)),
            takes=np.flatnonzero((listing.engines == sink) & (listing.dpdon >> source & 1 == 1)),
        )
        for source, sink in permutations(Engine, 2)
    ]


def awaited_instructions(listing: Listing) -> dict[int, list[int]]:
    """Returns, for each instruction that takes tokens, the earlier ones that post them. A missing token is an error."""
    awaited: dict[int, list[int]] = {}
    for channel in token_channels(listing):
        if (starved := channel.first_starved()) is not None:
            raise MachineCodeError(
                f"{listing.describe(starved)} can deadlock: it waits for a token from the "
                f"{channel.source.name.lower()} engine that no earlier instruction posts."
            )
        for post, take in zip(channel.posts.tolist(), channel.takes.tolist(), strict=False):
            awaited.setdefault(take, []).append(post)
    return awaited
