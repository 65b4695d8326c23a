"""Which rows go into which micro-batch, so that few prefixes are computed twice and no rank waits for another.

FSDP runs the ranks in lock step: a *round* of one pack on each rank takes as long as its largest. So the sorted rows
are cut into even packs, packs of like size make a round, and those of a round trade rows until they are level.
Only the rows' lengths matter here. A pack is a list of row numbers, in rising order.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise, product

Pack = list[int]

_LEVEL = 1.005  # a round is level when its largest pack is within this factor of the mean
# These bound the time that levelling takes. Twice as much of each gains under 0.5% on ALFWorld.
_TRADES = 4  # for each pack of a round
_PARTNERS = 4  # the smallest packs, with which the largest tries to trade
_OFFERS = 16  # rows of each side


@dataclass
class Trees:
    """Rows in the order of their tokens. A pack holds each prefix of its rows once."""

    lengths: list[int]
    shared: list[int]  # how many tokens each row has in common with the one before it

    def common(self, first: int, later: int) -> int:
        """The tokens that two rows have in common."""
        return min(self.shared[first + 1 : later + 1])

    def size(self, pack: Pack) -> int:
        return sum(self.lengths[row] for row in pack) - sum(self.common(*pair) for pair in pairwise(pack))

    def own(self, row: int) -> int:
        """The tokens that no other row has: about what it adds to a pack of its relatives."""
        return self.lengths[row] - max(self.shared[row : row + 2])

    def fill(self, limit: int) -> list[Pack]:
        """The next pack computes the prefix at a cut again, so a pack ends where that costs least for its size."""
        shared = [*self.shared, 0]
        packs = []
        start = 0
        while start < len(self.lengths):
            best = start  # where the pack ends
            best_size = 0
            size = shared[start]  # the first row computes its whole prefix
            for end in range(start + 1, len(self.lengths) + 1):
                size += self.lengths[end - 1] - shared[end - 1]
                if size > limit and best > start:
                    break
                if 2 * best_size < limit or shared[end] * best_size <= shared[best] * size:
                    best = end
                    best_size = size
            packs.append(list(range(start, best)))
            start = best
        return packs


@dataclass
class Padded:
    """Rows from the longest to the shortest, so that neighbours need little padding. A pack has them side by side."""

    lengths: list[int]

    def size(self, pack: Pack) -> int:
        return len(pack) * self.lengths[pack[0]] if pack else 0

    def own(self, row: int) -> int:
        return self.lengths[row]

    def fill(self, limit: int) -> list[Pack]:
        packs: list[Pack] = []
        for row in range(len(self.lengths)):
            if not packs or (len(packs[-1]) + 1) * self.lengths[packs[-1][0]] > limit:
                packs.append([])
            packs[-1].append(row)
        return packs


def rounds(rows: Trees | Padded, limit: int, ranks: int) -> list[list[Pack]]:
    """For each round, a pack for each rank. None has over `limit` tokens, unless it is a single row."""
    count = max(math.ceil(len(rows.fill(limit)) / ranks), 1) * ranks
    packs = sorted(cut(rows, limit, count), key=rows.size, reverse=True)
    return [_levelled(rows, packs[start : start + ranks]) for start in range(0, count, ranks)]


def cut(rows: Trees | Padded, limit: int, count: int) -> list[Pack]:
    """Exactly `count` packs, which must be enough for `limit`. If fewer would do, a lower limit evens them out."""
    packs = rows.fill(limit)
    if len(packs) < count:
        lowest = bisect_left(range(limit), True, key=lambda lower: len(rows.fill(lower)) <= count)
        packs = rows.fill(lowest)
    return packs + [[] for _ in range(count - len(packs))]


def _levelled(rows: Trees | Padded, packs: list[Pack]) -> list[Pack]:
    """The largest pack gives a row to a small one, or swaps it for a shorter one, while both end up smaller than it."""
    sized = sorted((rows.size(pack), pack) for pack in packs)
    for _ in range(_TRADES * len(packs)):
        most, large = sized[-1]
        if most * len(sized) <= _LEVEL * sum(size for size, _ in sized):
            break
        trades = []
        for place, (size, small) in enumerate(sized[:-1][:_PARTNERS]):
            traded = [(rows.size(pack), pack) for pack in _trade(rows, large, small, (most - size) / 2)]
            trades.append((max(traded)[0], place, traded))
        larger, place, traded = min(trades)
        if larger >= most:
            break
        sized = sorted(sized[:place] + sized[place + 1 : -1] + traded)
    return [pack for _, pack in reversed(sized)]


def _trade(rows: Trees | Padded, large: Pack, small: Pack, tokens: float) -> tuple[Pack, Pack]:
    """The two packs after the move or the swap that shifts about that many tokens from the first to the second."""
    own = {row: rows.own(row) for row in large[:_OFFERS] + small[:_OFFERS]}
    moves = [(abs(own[row] - tokens), [row]) for row in large[:_OFFERS]]
    pairs = product(large[:_OFFERS], small[:_OFFERS])
    swaps = [(abs(own[row] - own[other] - tokens), [row, other]) for row, other in pairs]
    _, crossing = min(moves + swaps)  # the rows that change sides
    return sorted(set(large) ^ set(crossing)), sorted(set(small) ^ set(crossing))
