"""From turns to the micro-batches of one rank.

A *row* is the longest sequence of a chain of turns that extend each other: a growing chat is one row, and a history
window gives a row a turn. Rows are then padded side by side, or packed as a *tree* that holds shared prefixes once.
balancing.py decides which rows go together.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import attention, balancing, ranks
from common.episodes import Episode, Turn, shared_length, turns_of

_Paths = tuple[list[int], Sequence[Sequence[int]]]  # for each row: how many tokens are its own, and where all lie


@dataclass
class Batch:
    """One forward pass. "Reply tokens" are those of `turns`, in that order; there may be none."""

    turns: list[Turn]
    targets: Tensor  # (reply tokens,) the sampled ids
    positions: Tensor  # (reply tokens,) which of the flattened outputs predicts each target
    _tokens: dict[str, Tensor]  # the ids, and in a tree their positions
    _paths: _Paths | None  # in a tree
    _episode_weights: Tensor  # (reply tokens,)
    _total_tokens: int
    episodes: list[Episode] = field(default_factory=list)  # those of all batches and ranks, for a teacher to read

    @property
    def is_tree(self) -> bool:
        return self._paths is not None

    @property
    def inputs(self) -> dict[str, Any]:
        """The model's arguments. They are made for each pass, so that a batch holds no attention masks after it."""
        if self._paths is None:
            return self._tokens
        return {**self._tokens, "attend": attention.along_paths(*self._paths)}

    def per_token(self, values: Mapping[Turn, float] | Mapping[Turn, Tensor]) -> Tensor:
        """Lay out a number for each turn, or a tensor over each turn's reply, as (reply tokens,)."""
        pieces = [torch.as_tensor(values[turn], dtype=torch.float32).expand(len(turn.reply)) for turn in self.turns]
        return torch.cat([torch.zeros(0), *pieces]).to(self.targets.device)

    def by_turn(self, values: Tensor) -> dict[Turn, Tensor]:
        """The reverse of `per_token`: cut (reply tokens, ...) into a piece for each turn."""
        return dict(zip(self.turns, values.split([len(turn.reply) for turn in self.turns]), strict=True))

    def episode_mean(self, values: Tensor) -> Tensor:
        """This batch's part of the whole minibatch's mean: over each episode's tokens, then over episodes."""
        return (values * self._episode_weights).sum()

    def token_mean(self, values: Tensor) -> Tensor:
        """This batch's part of the mean over all reply tokens of the whole minibatch."""
        return values.sum() / self._total_tokens


@dataclass
class _Row:
    tokens: "array[int]"  # every rank sorts and compares all rows, which is slow with lists
    turns: list[Turn]


def split_minibatches(episodes: list[Episode], minibatch_turns: int) -> list[list[Episode]]:
    """Whole episodes, in order, in near-equal minibatches of about `minibatch_turns` turns."""
    episodes = [episode for episode in episodes if episode.turns]
    sizes = [len(episode.turns) for episode in episodes]
    count = math.ceil(sum(sizes) / minibatch_turns)
    # An episode goes where its middle falls.
    middles = [end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
    cuts = [bisect_left(middles, sum(sizes) * part / count) for part in range(count)]
    return [episodes[start:end] for start, end in pairwise([*cuts, len(sizes)]) if start < end]


def pack(
    episodes: list[Episode], max_tokens: int, tree: bool, normaliser: float | None = None, skip: Container[Turn] = ()
) -> list[Batch]:
    """This rank's micro-batches of `episodes`, which every rank must hold in full.

    Each rank works out the same plan, and those with less to do get empty batches, because every forward pass is a
    collective under FSDP. `episode_mean` divides by `normaliser` (default: the number of episodes).
    The turns in `skip` are left out, but every mean still counts them, as zeros.
    """
    weights: dict[Turn, float] = {}
    nonempty = [episode for episode in episodes if episode.turns]
    for episode in nonempty:
        tokens = sum(len(turn.reply) for turn in episode.turns)
        weights |= dict.fromkeys(episode.turns, 1 / (tokens * (normaliser or len(nonempty))))

    rows, shape = rows_of([turn for turn in turns_of(episodes) if turn not in skip], tree)
    total_tokens = max(sum(len(turn.reply) for turn in weights), 1)
    batches = []
    for packs in balancing.rounds(shape, max_tokens, ranks.SIZE):
        batches.append(_batch([rows[number] for number in packs[ranks.RANK]], tree, weights, total_tokens))
    return batches


def pack_here(turns: list[Turn], max_tokens: int, tree: bool) -> list[Batch]:
    """Micro-batches of turns that this rank alone holds. All ranks must call it, and get equally many."""
    rows, shape = rows_of(turns, tree)
    count = max(1, *ranks.gather(len(shape.fill(max_tokens))))
    packs = sorted(balancing.cut(shape, max_tokens, count), key=shape.size, reverse=True)
    weights = dict.fromkeys(turns, 0.0)
    return [_batch([rows[number] for number in numbers], tree, weights, 1) for numbers in packs]


def rows_of(turns: list[Turn], tree: bool) -> tuple[list[_Row], balancing.Trees | balancing.Padded]:
    """Sorting puts each sequence just before one that extends it, and next to those that share most with it."""
    rows: list[_Row] = []
    shared = []  # with the row before
    sequences = [array("I", turn.prompt + turn.reply[:-1]) for turn in turns]
    for tokens, turn in sorted(zip(sequences, turns, strict=True), key=lambda pair: pair[0]):
        common = shared_length(rows[-1].tokens, tokens) if rows else 0
        if rows and common == len(rows[-1].tokens):
            rows[-1].tokens = tokens
            rows[-1].turns.append(turn)
        else:
            rows.append(_Row(tokens, [turn]))
            shared.append(common)
    if tree:
        return rows, balancing.Trees([len(row.tokens) for row in rows], shared)
    rows.sort(key=lambda row: -len(row.tokens))
    return rows, balancing.Padded([len(row.tokens) for row in rows])


def _batch(rows: list[_Row], tree: bool, weights: dict[Turn, float], total_tokens: int) -> Batch:
    rows = rows or [_Row(array("I", [0]), [])]  # a rank with nothing to do still joins the pass, with one token
    tokens, paths, own_lengths = _as_tree(rows) if tree else _as_rows(rows)  # paths[r][i]: where token i of row r lies
    turns = []
    positions = []
    for row, path in zip(rows, paths, strict=True):
        turns += row.turns
        positions += [path[len(turn.prompt) - 1 :][: len(turn.reply)] for turn in row.turns]
    targets = _join([turn.reply for turn in turns])
    per_token = np.repeat([weights[turn] for turn in turns], [len(turn.reply) for turn in turns]).astype(np.float32)
    episode_weights = torch.tensor(per_token, device=ranks.DEVICE)
    in_tree = (own_lengths, paths) if own_lengths else None
    return Batch(turns, targets, _join(positions), tokens, in_tree, episode_weights, total_tokens)


def _as_rows(rows: list[_Row]) -> tuple[dict[str, Tensor], Sequence[Sequence[int]], None]:
    width = max(len(row.tokens) for row in rows)
    # Padding goes on the right, where a causal model cannot see it, so there is no mask and no pad id to get wrong.
    padded = _join([row.tokens + array("I", [0]) * (width - len(row.tokens)) for row in rows]).view(len(rows), width)
    return {"input_ids": padded}, [range(r * width, (r + 1) * width) for r in range(len(rows))], None


def _as_tree(rows: list[_Row]) -> tuple[dict[str, Tensor], Sequence[Sequence[int]], list[int]]:
    tokens = array("I")
    depths = []  # for each row, the positions of its own tokens
    paths: list[array[int]] = []
    for number, row in enumerate(rows):
        inherited = paths[-1][: shared_length(rows[number - 1].tokens, row.tokens)] if paths else array("I")
        depths.append(np.arange(len(inherited), len(row.tokens)))
        own = np.arange(len(tokens), len(tokens) + len(depths[-1]), dtype="I")
        paths.append(inherited + array("I", own.tobytes()))
        tokens += row.tokens[len(inherited) :]
    return {"input_ids": _join([tokens])[None], "position_ids": _join(depths)[None]}, paths, list(map(len, depths))


def _join(pieces: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
    return torch.tensor(np.concatenate(pieces) if pieces else [], dtype=torch.long, device=ranks.DEVICE)
