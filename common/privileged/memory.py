"""A store of notes that is searched by similarity, its file, and the notes in a model's reply.

Every rank holds the same records and changes them in the same way. Rank 0 alone embeds and searches, and tells the
others what it found, so that no rounding can set them apart. A record is text, and is never executed.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from common import ranks
from common.episodes import Episode
from common.privileged.embedding import Embed
from common.run import folder, records
from envs import Env
from envs.mix import Mix

Step = tuple[str, str]  # an action, and the environment's answer

_LONGEST_NOTE, _LONGEST_OBSERVATION = 400, 300  # characters: of a field that a model wrote, and of a logged answer
_LONGEST_LINE = 50_000  # characters in a record of a file


@dataclass
class Record:
    tier: str
    key: str  # when it applies. This is what is embedded
    body: str = ""
    id: int = 0  # 0 until it is stored
    source_task: str = ""  # or how else it came to be
    n_selected: int = 0
    n_success: int = 0  # of the tasks that it was selected for
    value: float = 0.0

    def __str__(self) -> str:
        return f"{self.key}: {self.body}" if self.body else self.key


class Found(NamedTuple):
    record: Record
    similarity: float


class Memory:
    """Ids count up from 1, and none is used twice. A removed record stays in the archive."""

    def __init__(self, embed: Embed, stored: Iterable[Record] = (), archive: Iterable[Record] = ()) -> None:
        self.records = {record.id: record for record in stored}
        self.archive = {record.id: record for record in archive}  # in the order of removal
        self._last_id = max([0, *self.records, *self.archive])
        self.embed, self._keys = embed, _Keys(embed)
        # By tier, as (2, records): their ids, and the places of their keys.
        self._tables: dict[str, np.ndarray] = defaultdict(lambda: np.empty((2, 0), np.int64))
        self._unlisted = list(self.records.values())  # in no table yet

    def __getitem__(self, id: int) -> Record:
        return self.records.get(id) or self.archive[id]

    def add(self, record: Record) -> int:
        self._last_id += 1
        self.records[self._last_id] = stored = replace(record, id=self._last_id)
        self._unlisted.append(stored)
        return stored.id

    def remove(self, id: int) -> None:
        self.archive[id] = self.records.pop(id)
        if (tier := self.archive[id].tier) in self._tables:
            self._tables[tier] = self._tables[tier][:, self._tables[tier][0] != id]

    def snapshot(self) -> tuple[int, int]:
        """Records never change their text, so two counts tell all that it holds now."""
        return self._last_id, len(self.archive)

    def copy(self, snapshot: Sequence[int]) -> "Memory":
        """As it was then. The two share their records, whose counts and values are today's."""
        last_id, removed = snapshot
        kept = sorted([*self.records.values(), *list(self.archive.values())[removed:]], key=lambda record: record.id)
        other = Memory(self.embed, [record for record in kept if record.id <= last_id])
        other._last_id, other._keys = last_id, self._keys
        return other

    def nearest(self, queries: list[str], count: int, floor: float = -2, by_tier: bool = False) -> list[list[Found]]:
        """For each query, the `count` most similar records (of each tier), best first. All ranks must call it.

        Ties go by a fixed shuffle of the ids: by age, either the first notes or the last would crowd out all others.
        """
        if not (self.records and queries and count):
            return [[] for _ in queries]
        found = ranks.gather(self._search(queries, count, floor, by_tier) if ranks.RANK == 0 else [])[0]
        return [[Found(self.records[id], similarity) for id, similarity in hits] for hits in found]

    def _search(self, queries: list[str], count: int, floor: float, by_tier: bool) -> list[list[tuple[int, float]]]:
        new, self._unlisted = [record for record in self._unlisted if record.id in self.records], []
        places = self._keys.places([record.key for record in new])
        for tier in {record.tier for record in new}:
            columns = [(record.id, place) for record, place in zip(new, places, strict=True) if record.tier == tier]
            self._tables[tier] = np.hstack([self._tables[tier], np.array(columns).T])
        tables = [self._tables[tier] for tier in sorted(self._tables)]
        parts = tables if by_tier else [np.hstack(tables)]

        def best(part: np.ndarray, by_key: np.ndarray) -> list[tuple[int, float]]:
            ids, scores = part[0], by_key[part[1]]
            lowest = np.partition(scores, -count)[-count] if len(scores) > count else floor
            ids, scores = ids[close := scores >= max(lowest, floor)], scores[close]
            order = np.lexsort((ids * 2654435761 % 2**32, -scores))[:count]
            return list(zip(ids[order].tolist(), scores[order].tolist(), strict=True))

        found = []
        for start in range(0, len(queries), 64):  # a few at a time: (queries, keys) could fill the memory
            for by_key in self._keys.similarities(queries[start : start + 64]):
                hits = [hit for part in parts for hit in best(part, by_key)]
                found.append(sorted(hits, key=lambda hit: -hit[1]))
        return found


class _Keys:
    """A vector for each distinct key, so that equal keys tie exactly."""

    def __init__(self, embed: Embed) -> None:
        self.embed, self._places, self._vectors = embed, dict[str, int](), torch.empty(0)

    def places(self, keys: list[str]) -> list[int]:
        if new := sorted({key for key in keys if key not in self._places}, key=lambda key: (len(key), key)):
            vectors, used = self.embed(new), len(self._places)
            if used + len(new) > len(self._vectors):  # room for twice as many; untouched pages cost nothing
                self._vectors, old = vectors.new_empty(2 * (used + len(new)), vectors.shape[1]), self._vectors
                self._vectors[:used] = old[:used] if used else 0
            self._vectors[used : used + len(new)] = vectors
            self._places |= {key: used + i for i, key in enumerate(new)}
        return [self._places[key] for key in keys]

    def similarities(self, queries: list[str]) -> np.ndarray:
        """Cosines, as (queries, keys)."""
        return self.embed(queries).numpy() @ self._vectors[: len(self._places)].numpy().T


def read(path: Path, tiers: Sequence[str]) -> list[Record]:
    """A file of records, in the order of their ids. Those without one are numbered after the others."""

    def check(record: Record) -> object:
        record.tier = record.tier.strip().lower()
        if record.tier not in tiers:
            raise ValueError(f"the tier '{record.tier[:40]}' is none of {', '.join(tiers)}.")
        if not record.key.strip():
            raise ValueError("the key is empty. It says when the record applies, and is what is searched.")
        if len(record.key) + len(record.body) > _LONGEST_LINE:
            raise ValueError(f"the record has more than {_LONGEST_LINE:,} characters.")
        if not (0 <= record.id < 2**31 and 0 <= record.n_success <= record.n_selected and abs(record.value) < 1e9):
            raise ValueError("id, n_selected, n_success (at most n_selected) or value is out of range.")
        return f"id {record.id}" if record.id else object()

    stored = records.read(path, Record, check)
    for id, record in enumerate([r for r in stored if not r.id], max([0, *(r.id for r in stored)]) + 1):
        record.id = id
    return sorted(stored, key=lambda record: record.id)


def write(path: Path, stored: Iterable[Record]) -> None:
    folder.write(path, "".join(json.dumps(vars(record), ensure_ascii=False) + "\n" for record in stored))


def object_in(reply: str) -> dict[str, Any]:
    """The JSON object that a reply begins after any reasoning, with its keys in lower case. Empty if there is none."""
    text = reply.rpartition("</think>")[2]
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: {k.lower(): v for k, v in pairs}, strict=False)
    try:
        return decoder.raw_decode(text, text.index("{"))[0]
    except (ValueError, RecursionError):
        return {}


def text_in(value: Any, longest: int = _LONGEST_NOTE) -> str:
    """A text from a model's JSON, where it may also be a list of steps. Anything else is empty."""
    parts = [part for part in (value if isinstance(value, list) else [value]) if isinstance(part, str)]
    return "; ".join(parts).strip()[:longest].encode(errors="replace").decode()  # JSON can spell half a character


def one_line(value: Any, longest: int = _LONGEST_NOTE) -> str:
    return " ".join(text_in(value, longest).split())


def labels_in(listed: Any) -> list[str] | None:
    """From a model's list of labels, such as "Tip 1". None if it is no list."""
    return [one_line(label).lower().replace(" ", "") for label in listed] if isinstance(listed, list) else None


def notes_in(listed: Any, tier: str, task: str, most: int) -> list[Record]:
    """From a model's list of {"key", "body"}. A bare text is a key, and what has no real key is dropped."""
    notes = [
        note if isinstance(note, dict) else {"key": note} for note in (listed if type(listed) is list else [listed])
    ]
    made = [Record(tier, one_line(note.get("key")), text_in(note.get("body")), source_task=task) for note in notes]
    return [record for record in made if record.key.lower() not in ("", "none", "...")][:most]


def steps_of(env: Env, episode: Episode) -> list[Step]:
    """An episode without its reasoning, and with only the start of each observation."""
    action = (env.part(episode.task) if isinstance(env, Mix) else env).parse
    return [(action(turn.text), one_line(turn.observation, _LONGEST_OBSERVATION)) for turn in episode.turns]


def transcript(steps: Sequence[Step], shorten: bool = True) -> str:
    """Of more than ten steps, the first four and the last four."""
    lines = [f"Action: {action}\nObservation: {observation}" for action, observation in steps]
    if shorten and len(lines) > 10:
        lines[4:-4] = [f"({len(lines) - 8} steps are left out.)"]
    return "\n".join(lines)
