"""A teacher reads the student's conversation in its own way, and its results are keyed by the student's turns.

Its own way is its chat template, its tokenizer, a hint, and the type of task that it is for. `_Reader` turns each of
the student's turns into a `_Reading`, a model or a server scores that, and `Teacher` hands the scores back.
`run.load_teacher` is the way in.
"""

import math
import re
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

from common import costs, models, ranks
from common._interrupts import RunError
from common.chat import Chat
from common.episodes import Episode, Turn, shared_length, turns_of
from common.logits import Patchwork, Prediction, TopK, token_divergence
from common.packing import Batch
from common.policy import Policy
from common.rollouts import Player
from common.settings import Settings, require
from common.teacher_server import Server
from envs import tasks_of
from envs.tools import as_schemas

CLIP = 3.0  # on a chunk's log-ratio, so that a few chunks which the teacher rules out cannot decide the gradient
_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}  # the alphabet of byte-level tokenizers


def load(
    player: Player,
    pin: Callable[[str, str], str],
    name: str,
    url: str | None = None,
    by_type: Mapping[str, str] | None = None,
    kl: str = "sampled",
    top_k: int | None = None,
) -> Policy:
    """`name` teaches the types of task that have no teacher in `by_type`. With `url`, it is on that vLLM server.

    `kl` and `top_k` say what the loss will ask for, so that a teacher which cannot give it is refused before it loads.
    `pin(role, name)` gives a model's folder or hub id, and refuses to resume a run with other weights in it.
    """
    env = player.pool.env
    splits = tasks_of(env)
    by_type = by_type or {}
    types = {env.task_type(task) for tasks in splits.values() for task in tasks} if by_type else {"all"}
    for kind in by_type:
        require(kind in types, f"--teachers: no task has the type {kind!r}. There are: {', '.join(sorted(types))}.")
    chosen: dict[str | None, tuple[str, str | None]] = {}  # a model and its server, by type. None is for the rest
    for kind, model in by_type.items():
        chosen[kind] = pin(f"teacher of {kind}", model), None
    if url or player.cfg.eval_env or types - set(by_type):
        chosen[None] = pin("teacher", name), url

    readers = {choice: _Reader(player, *choice) for choice in dict.fromkeys(chosen.values())}
    for reader in readers.values():
        reader.check(kl, top_k)
        for tasks in filter(None, splits.values()):  # refuses a template whose calls cannot be read
            reader.chat.with_tools(as_schemas(env.task_tools(tasks[0])))
    for reader in readers.values():
        reader.load(name, top_k)
    first, *others = readers.values()
    if not others and first.reads_as_student and isinstance(first.scorer, Policy):
        return first.scorer
    return Teacher(player, {kind: readers[choice] for kind, choice in chosen.items()})


def template_for(model: str, cfg: Settings) -> str | None:
    """A teacher's --chat_template: none if it has a template of its own, and otherwise the student's."""
    return None if models.load_tokenizer(model).chat_template else cfg.chat_template or cfg.student


@dataclass(eq=False)
class _Reading(Turn):
    """A turn in a teacher's prompt and ids. Its `logprobs` are still the sampler's, for the student's tokens."""

    reader: "_Reader" = field(kw_only=True)
    cuts: list[tuple[int, int]] | None = None  # with another tokenizer: see `chunk_cuts`
    scores: Tensor | None = None  # for the student's tokens, once they are known


class Teacher(Policy):
    """A `Policy` without weights of its own: each turn goes to the model or server that reads it."""

    def __init__(self, player: Player, by_type: dict[str | None, "_Reader"]) -> None:
        self._player = player
        self._cfg = player.cfg
        self._by_type = by_type
        self._readers = list(dict.fromkeys(by_type.values()))
        self._without_hint: MutableMapping[Turn, _Reading] = WeakKeyDictionary()
        self.vocabulary = models.vocabulary_size(player.cfg.student, player.chat.tokenizer)
        given = {reader.scorer.gives if reader.has_same_ids else "sampled" for reader in self._readers}
        self.gives = "sampled" if "sampled" in given else "top_k" if "top_k" in given else "all"

    def view(self, episodes: list[Episode], hints: list[str] | None = None) -> dict[Turn, Turn]:
        seen: dict[Turn, Turn] = {}
        for episode, hint in zip(episodes, [None] * len(episodes) if hints is None else hints, strict=True):
            if hint is not None:
                seen |= self._reader_of(episode).read(episode, hint)
                continue
            if not all(isinstance(turn, _Reading) or turn in self._without_hint for turn in episode.turns):
                self._without_hint.update(self._reader_of(episode).read(episode, None))
            seen |= {turn: self._without_hint.get(turn, turn) for turn in episode.turns}
        return seen

    def score(self, episodes: list[Episode], hints: list[str] | None = None) -> dict[Turn, Tensor]:
        readings = _readings(self.view(episodes, hints))
        for reader in self._readers:  # all ranks go through all teachers, since each pass is a collective
            reader.score([reading for reading in readings.values() if reading.reader is reader])
        return {turn: reading.scores for turn, reading in readings.items() if reading.scores is not None}

    def logprobs(self, batch: Batch) -> Tensor:
        """The first batch of an update scores all its episodes, so a server can fail only before the first step."""
        return batch.per_token(self.score(batch.episodes))

    def predict(self, batch: Batch) -> Prediction:
        return self.predict_instead(batch, self.view(batch.episodes))

    def predict_instead(self, batch: Batch, others: Mapping[Turn, Turn]) -> Prediction:
        require(self.gives != "sampled", "This teacher scores only the sampled tokens. Use `score` or `logprobs`.")
        readings = _readings(others)
        parts: list[Prediction | TopK] = []
        for reader in self._readers:
            own = [turn for turn in batch.turns if readings[turn].reader is reader]
            if isinstance(reader.scorer, Server):
                reader.score([reading for reading in readings.values() if reading.reader is reader])
                parts.append(reader.scorer.likeliest([readings[turn] for turn in own], reader.swap))
            else:
                parts.append(reader.scorer.predict_instead(replace(batch, turns=own), readings))
        if len(parts) == 1 and isinstance(parts[0], Prediction):
            return parts[0]
        owners = batch.per_token({turn: self._readers.index(readings[turn].reader) for turn in batch.turns}).long()
        rows = torch.zeros_like(owners)
        for number in range(len(parts)):
            rows[owners == number] = torch.arange(int((owners == number).sum()), device=rows.device)
        no_head = torch.empty(self.vocabulary, 0, device=rows.device)
        return Patchwork(torch.stack([owners, rows], 1), no_head, parts=parts)

    def unload(self) -> None:
        for reader in self._readers:
            if isinstance(reader.scorer, Policy):
                reader.scorer.unload()

    def _reader_of(self, episode: Episode) -> "_Reader":
        if len(self._readers) == 1:
            return self._readers[0]
        kind = self._player.pool.env.task_type(episode.task) if episode.task else None
        require(episode.task or episode.opening, "Several teachers need whole episodes, to tell the type of task.")
        require(kind in self._by_type or None in self._by_type, "--teachers has no teacher for a dialogue.")
        return self._by_type.get(kind) or self._by_type[None]


def _readings(view: Mapping[Turn, Turn]) -> dict[Turn, _Reading]:
    readings = {turn: reading for turn, reading in view.items() if isinstance(reading, _Reading)}
    if len(readings) < len(view):
        raise TypeError("This teacher reads a conversation in its own way. Make its prompts with `teacher.view`.")
    return readings


class _Reader:
    """One teacher, and how it reads."""

    def __init__(self, player: Player, model: str, url: str | None) -> None:
        cfg = player.cfg
        student = player.chat
        self._player = player
        self._model = model
        self._url = url
        self._positions = models.context_limit(model) or math.inf
        self.chat = models.load_chat(model, replace(cfg, chat_template=template_for(model, cfg)))
        self._opened = _opened_by(self.chat)
        self.has_same_ids = bool(models.shared_vocabulary(model, cfg.student))
        self.reads_as_student = self.has_same_ids and _format_of(self.chat) == _format_of(student)
        self.swap: dict[int, int] = {}  # its end of a reply stands for the student's
        if self.has_same_ids and self.chat.end_of_reply != student.end_of_reply:
            self.swap = {student.end_of_reply: self.chat.end_of_reply, self.chat.end_of_reply: student.end_of_reply}

    def check(self, kl: str, top_k: int | None) -> None:
        cfg = self._player.cfg
        require(
            cfg.max_context <= self._positions,
            f"The context is {cfg.max_context} tokens, but the teacher {self._model} has {self._positions} positions. "
            "Lower --max_context to that.",
        )
        if kl == "sampled" or (self.has_same_ids and (top_k or not self._url)):
            return
        why = f"The teacher {self._model} " + ("is on a server" if self.has_same_ids else "has another tokenizer")
        asked = f"--top_k {top_k}" if top_k else f"--kl {kl}"
        fix = "Give --top_k, or --kl sampled." if self.has_same_ids else "Give --kl sampled, and no --top_k."
        require(kl == "reverse" and not top_k, f"{why}, so it has no whole distributions for {asked}. {fix}")
        ranks.say(f"{why}, so the reverse KL is estimated from the sampled tokens.")

    def load(self, name: str, top_k: int | None) -> None:
        self.scorer: Policy | Server
        if self._url:
            self.scorer = Server(self._url, [name, self._model], self._player.cfg, top_k)
            self._positions = self.scorer.positions
            return
        self.scorer = Policy(self._model, self._player.cfg, self._player.retell)
        if self.swap:
            ids = range(models.vocabulary_size(self._model, self.chat.tokenizer))
            self.scorer.swap = torch.tensor([self.swap.get(token, token) for token in ids], device=ranks.DEVICE)

    def read(self, episode: Episode, hint: str | None) -> dict[Turn, _Reading]:
        """Without a hint, not even an empty one, the teacher is told what the student was."""
        if self.reads_as_student:
            told = episode if hint is None else self._player.retell(episode, hint)
            readings = [_Reading(turn.prompt, turn.reply, [], reader=self) for turn in told.turns]
        else:
            if hint is None:
                (plain,) = self._player.retell(replace(episode, turns=episode.turns[:1])).turns
                if plain.prompt != episode.turns[0].prompt:
                    raise TypeError("A teacher with its own template needs whole episodes, and any hints as `hints`.")
            written = [replace(turn, reply=self._written(turn)) for turn in episode.turns]
            told = replace(self._player, chat=self.chat).retell(replace(episode, turns=written), hint or "")
            readings = [self._reading(*pair) for pair in zip(episode.turns, told.turns, strict=True)]
        longest = max((len(reading.prompt) + len(reading.reply) for reading in readings), default=0)
        if longest > self._positions:
            raise RunError(
                f"As the teacher {self._model} reads it, a turn has {longest} tokens, but it has {self._positions} "
                "positions. Lower --max_context, or shorten any hints.",
                together=True,
            )
        return dict(zip(episode.turns, readings, strict=True))

    @costs.phase("scoring")
    def score(self, readings: list[_Reading]) -> None:
        new: list[Any] = [reading for reading in readings if reading.scores is None]
        scores = self.scorer.score([Episode("", turns=new)]) if new else {}
        for reading in new:
            reading.scores = scores[reading]
            if reading.cuts:
                require(reading.logprobs, "A teacher with another tokenizer scores only replies that were sampled.")
                reading.scores = by_chunks(reading.cuts, torch.tensor(reading.logprobs), scores[reading])

    def _written(self, turn: Turn) -> list[int]:
        """The ids after the teacher's prompt. Where only one of the two templates opens a thought, they even it out."""
        student = self._player.chat
        if not self.has_same_ids:
            return self.chat.encode_reply(student.decode(turn.reply))
        reply = [self.chat.end_of_reply if token in student.stop_ids else token for token in turn.reply]
        if self._repeats_opening(turn):
            return reply[shared_length(reply, self._opened) :]
        if student.encode_reply("")[:-1]:  # the student's replies have a header, or are in a thought from the start
            return reply if self._opened else _opened_by(student) + reply
        return self.chat.encode_reply("")[:-1] + reply

    def _reading(self, turn: Turn, told: Turn) -> _Reading:
        """Divide what the teacher reads into its prompt and the tokens that stand for the student's."""
        if self.has_same_ids:
            reply = [self.swap.get(token, token) for token in turn.reply]
            if self._repeats_opening(turn):
                return _Reading(told.prompt[: -len(self._opened)], reply, [], reader=self)
            return _Reading(told.prompt + told.reply[: -len(reply)], reply, [], reader=self)
        stopped = turn.reply[-1] in self._player.chat.stop_ids
        of_student = spelled(self._player.chat.tokenizer, turn.reply[:-1] if stopped else turn.reply)
        cuts = chunk_cuts(of_student, spelled(self.chat.tokenizer, told.reply[:-1]), stopped)
        start = cuts[0][1]
        reply = told.reply[start : cuts[-1][1]]
        cuts = [(own, other - start) for own, other in cuts]
        return _Reading(told.prompt + told.reply[:start], reply, turn.logprobs, reader=self, cuts=cuts)

    def _repeats_opening(self, turn: Turn) -> bool:
        student = self._player.chat
        return bool(self._opened) and not student.decode([]) and student.decode(turn.reply).startswith("<think>")


def _opened_by(chat: Chat) -> list[int]:
    """The ids with which a template opens a thought, if it does."""
    return chat.tokenizer.encode(chat.decode([]), add_special_tokens=False)


def _format_of(chat: Chat) -> tuple[str, list[int], int]:
    """A template may also write the tokenizer's own first and last token."""
    return chat.tokenizer.chat_template, chat.opening("?"), chat.end_of_reply


# Another tokenizer


def spelled(tokenizer: Any, ids: list[int]) -> list[bytes]:
    """The bytes of each token. Decoding a token by itself would lose a part of a character, or a leading space."""
    is_byte_level = "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)
    added = set(tokenizer.added_tokens_decoder)
    pieces = []
    for token, piece in zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True):
        if is_byte_level and token not in added:
            pieces.append(bytes(_BYTES[letter] for letter in piece))
        elif re.fullmatch("<0x[0-9A-F]{2}>", piece):  # SentencePiece's fallback
            pieces.append(bytes.fromhex(piece[3:5]))
        else:
            pieces.append(piece.replace("▁", " ").encode())
    return pieces


def chunk_cuts(student: list[bytes], teacher: list[bytes], stopped: bool) -> list[tuple[int, int]]:
    """Where both split a reply at the same byte, as (student's tokens, teacher's tokens) before it.

    A chunk lies between two cuts, and has tokens of both. If the reply `stopped`, the two end markers are the last.
    The teacher's tokens before the first cut, such as a header, stand for none of the student's.
    """
    ours = b"".join(student)
    theirs = b"".join(teacher)
    tail = shared_length(ours[::-1], theirs[::-1])
    if tail == min(len(ours), len(theirs)):
        blocks: Any = [(len(ours) - tail, len(theirs) - tail, tail)]
    else:  # a tokenizer has normalised the text, or the student has written a broken character
        blocks = SequenceMatcher(None, ours, theirs).get_matching_blocks()
    same_place = {a + i: b + i for a, b, size in reversed(blocks) for i in range(size + 1)}
    tokens_before = {place: count for count, place in enumerate(accumulate(map(len, teacher), initial=0))}

    cuts = [(0, tokens_before.get(same_place.get(0, 0), 0))]
    for count, place in enumerate(accumulate(map(len, student)), 1):
        other = tokens_before.get(same_place.get(place, -1), 0)
        if other > cuts[-1][1]:
            cuts.append((count, other))
    if stopped:
        return [*cuts, (len(student) + 1, len(teacher) + 1)]
    if len(cuts) > 1 and (cuts[-1][0] == len(student) or cuts[-1][1] == len(teacher)):
        cuts.pop()  # the last chunk takes what is left over on one side
    return [*cuts, (len(student), max(len(teacher), cuts[-1][1] + 1))]


def by_chunks(cuts: list[tuple[int, int]], student: Tensor, teacher: Tensor) -> Tensor:
    """Scores for the student's tokens: each one's own log-probability, plus its whole chunk's clipped log-ratio.

    So `teacher - student` is the chunk's log-ratio at each of them: the policy gradient with chunks as the actions.
    """
    scores = student.clone()
    for (start, other_start), (end, other_end) in pairwise(cuts):
        log_ratio = teacher[other_start:other_end].sum() - student[start:end].sum()
        scores[start:end] += log_ratio.clamp(-CLIP, CLIP)
    return scores


# Why a run fails


@torch.no_grad()
def agreement(
    student: Policy, teacher: Policy | None, episodes: list[Episode], hints: list[str] | None = None
) -> dict[str, Any]:
    """For `run.log`: means over the tokens of every 8th episode. It is empty if the teacher has no distributions.

    `top_k_overlap` is the share of the teacher's 16 likeliest tokens that are also among the student's.
    `entropy_gap` is the teacher's entropy less the student's, in nats.
    """
    sample = episodes[::8]
    if teacher is None or teacher.gives == "sampled" or not turns_of(sample):
        return {}
    seen = teacher.view(sample, hints and hints[::8])
    served = [reading.reader.scorer for reading in seen.values() if isinstance(reading, _Reading)]
    k = min([16, student.vocabulary, *(scorer.k for scorer in served if isinstance(scorer, Server))])

    def compare(log_teacher: Tensor, log_student: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        likeliest = log_teacher.topk(k).indices  # (tokens, k)
        shared = (likeliest[:, :, None] == log_student.topk(k).indices[:, None, :]).any(2)
        both = [log_teacher.exp(), log_student.exp()]
        if teacher.gives == "top_k":  # a server tells no more than these tokens, and what is left
            both = [p.gather(1, likeliest) for p in both]
            both = [torch.cat([p, (1 - p.sum(1, keepdim=True)).clamp(min=0)], 1) for p in both]
        of_teacher, of_student = (torch.special.entr(p).sum(1) for p in both)
        return shared.float().mean(1), {"gap": of_teacher - of_student}

    own_part = torch.zeros(2)
    for batch in student.batches(list(seen)):
        overlap, more = token_divergence(teacher.predict_instead(batch, seen), student.predict(batch), compare)
        own_part += torch.stack([batch.token_mean(overlap), batch.token_mean(more["gap"])]).cpu()
    overlap_mean, gap_mean = torch.stack(ranks.gather(own_part)).sum(0).tolist()
    return {"top_k_overlap": overlap_mean, "entropy_gap": gap_mean}
