"""From turns to the micro-batches of one rank.

A *row* is the longest sequence of a chain of turns that extend each other: a growing chat is one row, and a history
window gives a row a turn. Rows are then padded side by side, or packed as a *tree* that holds shared prefixes once.
"""

import math
from bisect import bisect_left
from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from common import attention, ranks
from common.episodes import Episode, Turn, shared_length, turns_of


@dataclass
class Batch:
    """One forward pass. "Reply tokens" are those of `turns`, in that order; there may be none."""

    turns: list[Turn]
    targets: Tensor  # (reply tokens,) the sampled ids
    inputs: dict[str, object]  # the model's arguments
    positions: Tensor  # (reply tokens,) which of the flattened outputs predicts each target
    _episode_weights: Tensor  # (reply tokens,)
    _total_tokens: int

    def per_token(self, values: Mapping[Turn, float] | Mapping[Turn, Tensor]) -> Tensor:
        """Lay out a number for each turn, or a tensor over each turn's reply, as (reply tokens,)."""
        pieces = [torch.as_tensor(values[turn], dtype=torch.float32).expand(len(turn.reply)) for turn in self.turns]
        return torch.cat([torch.zeros(0), *pieces]).to(self.targets.device)

    def episode_mean(self, values: Tensor) -> Tensor:
        """This batch's part of the whole minibatch's mean: over each episode's tokens, then over episodes."""
        return (values * self._episode_weights).sum()

    def token_mean(self, values: Tensor) -> Tensor:
        """This batch's part of the mean over all reply tokens of the whole minibatch."""
        return values.sum() / self._total_tokens


@dataclass
class _Row:
    tokens: list[int]
    turns: list[Turn]


def split_minibatches(episodes: list[Episode], minibatch_turns: int) -> list[list[Episode]]:
    """Whole episodes, in order, in near-equal minibatches of about `minibatch_turns` turns."""
    episodes = [episode for episode in episodes if episode.turns]
    sizes = [len(episode.turns) for episode in episodes]
    count = math.ceil(sum(sizes) / minibatch_turns)
    return [episodes[part] for part in _even_parts(sizes, count) if episodes[part]]


def pack(
    episodes: list[Episode], max_tokens: int, tree: bool, votes: float | None = None, skip: Container[Turn] = ()
) -> list[Batch]:
    """This rank's micro-batches of `episodes`, which every rank must hold in full.

    Each rank works out the same plan, and those with less to do get empty batches, because every forward pass is a
    collective under FSDP. `episode_mean` divides by `votes`, the loss normaliser (default: the number of episodes).
    The turns in `skip` are left out, but every mean still counts them, as zeros.
    """
    weights: dict[Turn, float] = {}
    nonempty = [episode for episode in episodes if episode.turns]
    for episode in nonempty:
        tokens = sum(len(turn.reply) for turn in episode.turns)
        weights |= dict.fromkeys(episode.turns, 1 / (tokens * (votes or len(nonempty))))
    total_tokens = max(sum(len(turn.reply) for turn in weights), 1)

    rows = _merge([turn for turn in turns_of(episodes) if turn not in skip])
    costs = [len(row.tokens) - shared for row, shared in zip(rows, _shared_lengths(rows, tree), strict=True)]
    plans = [(_fill_trees if tree else _fill_rows)(rows[part], max_tokens) for part in _even_parts(costs, ranks.SIZE)]
    own = plans[ranks.RANK]
    own += [[_Row([0], [])]] * (max(1, *map(len, plans)) - len(own))
    return [_batch(rows, tree, weights, total_tokens) for rows in own]


def pack_here(turns: list[Turn], max_tokens: int, tree: bool) -> list[Batch]:
    """Micro-batches of turns that this rank alone holds. All ranks must call it, and get equally many."""
    own = (_fill_trees if tree else _fill_rows)(_merge(turns), max_tokens)
    own += [[_Row([0], [])]] * (max(1, *ranks.gather(len(own))) - len(own))
    return [_batch(rows, tree, dict.fromkeys(turns, 0.0), 1) for rows in own]


def _even_parts(sizes: list[int], count: int) -> list[slice]:
    """Cut a list into `count` runs of about equal total size. An item goes where its middle falls."""
    middles = [end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
    cuts = [bisect_left(middles, sum(sizes) * part / count) for part in range(count)]
    return [slice(start, end) for start, end in pairwise([*cuts, len(sizes)])]


def _merge(turns: list[Turn]) -> list[_Row]:
    """Sorting puts each sequence just before one that extends it, and next to those that share most with it."""
    rows: list[_Row] = []
    for tokens, turn in sorted(((turn.prompt + turn.reply[:-1], turn) for turn in turns), key=lambda pair: pair[0]):
        if rows and tokens[: len(rows[-1].tokens)] == rows[-1].tokens:
            rows[-1].tokens = tokens
            rows[-1].turns.append(turn)
        else:
            rows.append(_Row(tokens, [turn]))
    return rows


def _shared_lengths(rows: list[_Row], tree: bool) -> list[int]:
    """How many tokens each row takes over from the one before."""
    return [shared_length(before.tokens, row.tokens) if tree else 0 for before, row in pairwise([_Row([], []), *rows])]


def _fill_rows(rows: list[_Row], max_tokens: int) -> list[list[_Row]]:
    packs: list[list[_Row]] = []
    for row in sorted(rows, key=lambda row: -len(row.tokens)):  # neighbours of like length need little padding
        if not packs or (len(packs[-1]) + 1) * len(packs[-1][0].tokens) > max_tokens:
            packs.append([])
        packs[-1].append(row)
    return packs


def _fill_trees(rows: list[_Row], max_tokens: int) -> list[list[_Row]]:
    """A prefix that spans two packs is computed twice, so a pack that is half full ends where least is shared."""
    shared = [*_shared_lengths(rows, tree=True), 0]
    packs, start = [], 0
    while start < len(rows):
        best, half_full, used = start, False, shared[start]
        for end in range(start + 1, len(rows) + 1):
            used += len(rows[end - 1].tokens) - shared[end - 1]
            if used > max_tokens and best > start:
                break
            if not half_full or shared[end] <= shared[best]:
                best, half_full = end, 2 * used >= max_tokens
        packs.append(rows[start:best])
        start = best
    return packs


def _batch(rows: list[_Row], tree: bool, weights: dict[Turn, float], total_tokens: int) -> Batch:
    inputs, paths = _as_tree(rows) if tree else _as_rows(rows)  # paths[r][i]: where token i of row r lies
    turns, positions = [], []
    for row, path in zip(rows, paths, strict=True):
        for turn in row.turns:
            turns.append(turn)
            positions += path[len(turn.prompt) - 1 : len(turn.prompt) + len(turn.reply) - 1]
    targets = _ids([token for turn in turns for token in turn.reply])
    episode_weights = torch.tensor([weights[turn] for turn in turns for _ in turn.reply], device=ranks.DEVICE)
    return Batch(turns, targets, inputs, _ids(positions), episode_weights, total_tokens)


def _as_rows(rows: list[_Row]) -> tuple[dict[str, object], list[list[int]]]:
    width = max(len(row.tokens) for row in rows)
    # Padding goes on the right, where a causal model cannot see it, so there is no mask and no pad id to get wrong.
    padded = [row.tokens + [0] * (width - len(row.tokens)) for row in rows]
    return {"input_ids": _ids(padded)}, [list(range(r * width, (r + 1) * width)) for r in range(len(rows))]


def _as_tree(rows: list[_Row]) -> tuple[dict[str, object], list[list[int]]]:
    tokens: list[int] = []
    depths: list[int] = []
    paths: list[list[int]] = []
    own_lengths = []
    for row, shared in zip(rows, _shared_lengths(rows, tree=True), strict=True):
        own = row.tokens[shared:]
        paths.append((paths[-1][:shared] if paths else []) + list(range(len(tokens), len(tokens) + len(own))))
        tokens += own
        depths += range(shared, len(row.tokens))
        own_lengths.append(len(own))
    attend = attention.along_paths(own_lengths, paths)
    return {"input_ids": _ids([tokens]), "position_ids": _ids([depths]), "attend": attend}, paths


def _ids(values: list[int] | list[list[int]]) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=ranks.DEVICE)
