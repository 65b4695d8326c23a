"""OPD-Evolver: an agent that learns to select, use, write and maintain its memory (arXiv:2606.17628).

One model plays four roles. In the *fast loop* its weights are frozen. For each task of a stream it retrieves records,
*selects* some, *executes* the task with them, and *writes* new ones; every 30 tasks it *maintains* the store. A record
is of one *tier*: a tip, a skill, a tool or a trajectory. The log then gives each record m a value V (*attribution*),
from the tasks of each type g (the paper's *group*) that selected it (P) or passed over it (U):

    A(m) = sum over g of |P| / (|P| + |U|) * (mean reward over P - mean reward over U)
    V(m) = alpha[tier] * gamma(m) * A(m)                    gamma(m) = 1 - 1 / sqrt(1 + times selected)

In the *slow loop* the model takes logged decisions anew. The *teacher*, which is the same model, scores those replies
with *hindsight* in its prompt: the values, or for the executor, which now has no memory, the records that helped and
a solved task. That is usually the very same task, as in the authors' code; the paper asks for any of its type.

    L = sum over the four roles of mean over samples of mean over tokens of KL(teacher || student)

Below come the equations, a section for each role (prompt, parser, action, hindsight), the two loops, the bookkeeping
of a round, and `train`.

Where the paper is silent or we depart from it:
- Prompts, the JSON formats and all limits of maintenance are our own. The reward is `Episode.reward`.
- In training, a batch of --wave tasks sees the same memory. `--wave 1` is the paper's order, as in evaluation.
- Nothing is sampled with top-k or top-p, and there is no dropout. Prompts keep the last 4 turns of an episode.
- The log keeps the first 300 characters of an observation, and the writer sees the first and last four steps of an
  attempt of more than ten. The maintainer's hindsight covers only the records that its prompt lists.
- The executor's solved task is the round's shortest success at that task, or else at the most similar one of its type.
- The executor learns from failed tasks too. A selection or a write is distilled only if a record's V exceeds 0.01,
  and of such writes the paper's best 30%.
- Candidates need a cosine of --min_similarity. `--without attribution` sets A(m) to 1.
- The default environment is ALFWorld, which the paper does not use.
- A sample that exceeds --max_context with its hindsight is counted and left out, never cut.
- `--without selection` and `maintenance` take that role away; `writing` takes away only its loss.
- Memory lasts from round to round. V is from one round's log; where that gives 0, a record keeps its earlier value.

    python opd_evolver.py
    torchrun --nproc_per_node 8 opd_evolver.py --student Qwen3-4B-Instruct-2507
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, islice
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from common import ranks
from common.episodes import Episode, Turn, flatten, success_rate, turns_of
from common.logits import kl_terms, log_mixture, token_divergence
from common.packing import split_minibatches
from common.policy import Policy, Student
from common.privileged import memory as store
from common.privileged.embedding import embedder
from common.privileged.memory import Found, Memory, Record, Trace
from common.rollouts import Player
from common.run import Result, Run, Stream, files, folder, in_epochs, main
from common.settings import OtherModels, Settings, require
from envs import after_reasoning


@dataclass
class Config(Settings):
    """Run a stream of tasks with a memory, value each record, and distil that hindsight into all four roles."""

    student: str = "tiny-evolver"  # a hub id, a folder, a run folder, or a short name such as Qwen3-4B-Instruct-2507
    updates: int = 300  # of the slow loop, over all rounds; 0 only evaluates
    tasks_per_update: int = 16  # logged decisions of each role (paper: unstated; authors' code: 8 samples a GPU)
    group_size: int = 1  # new samples of each decision (not the paper's group, a type of task); it draws one
    max_turns: int | None = 40  # null is the environment's own limit
    max_new_tokens: int = 1024  # in one reply, of any role (paper: unstated; this is the authors' code's)
    history: int | Literal["all"] = 4  # earlier turns that the executor's prompt keeps
    max_context: int = 16384  # no prompt and full reply is longer, the teacher's included
    lr: float = 1e-5  # the peak of each round's 5% warm-up and cosine (paper: unstated; this is the authors' code's)
    minibatch_turns: int = 100_000  # about this many turns in an optimiser step: by default, one step an update
    lora_rank: int = 32  # 0 trains all weights
    eval_every: int = 0  # updates between evaluations; 0 evaluates only before and after
    eval_samples: int = 3  # streams through each held-out split, each in its own order
    eval_temperature: float = 0.0  # of all four roles; 0 is greedy
    save_every: int = 10  # updates between checkpoints, and batches between the fast loop's; 0: only at the ends

    rounds: int = 1  # of the fast loop and then the slow loop
    stream_tasks: int = 7000  # in one round's fast loop; the training split is repeated if it has fewer
    wave: int = 30  # the fast loop's batch of tasks, which see the same memory; it also ends where maintenance is due
    eval_wave: int | None = 1  # the same in evaluation, whose first batch has no memory yet; null is --wave
    keep_trajectories: bool = True  # false: the writer adds nothing to that tier
    memory: str | None = None  # a memory.jsonl that training starts from
    eval_from_memory: bool = False  # evaluation starts from a copy of the training memory, instead of an empty one
    embedder: str = "Qwen/Qwen3-Embedding-0.6B"  # a hub id, a folder, or `words`, which only compares words
    retrieved: int = 3  # candidates from each tier
    min_similarity: float = 0.3  # the least cosine of a candidate
    maintain_every: int = 30  # tasks
    maintenance_turns: int = 8  # operations, at most
    listed_records: int = 40  # the newest, in the maintainer's prompt

    teacher: Literal["current", "frozen"] = "current"  # the student's present weights, or those that it began with
    loss: Literal["kl", "jsd"] = "kl"  # the paper's, or that of its authors' code
    without: Literal["slow_loop", "attribution", "selection", "writing", "maintenance"] | None = None  # an ablation
    select_all: bool = False  # a control: take every candidate, and ask no selector

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.without == "slow_loop":
            self.updates = 0
        self.at_least(1, "rounds", "stream_tasks", "wave", "eval_wave", "retrieved")
        self.at_least(1, "maintain_every", "maintenance_turns", "listed_records")
        require(-1 <= self.min_similarity <= 1, f"--min_similarity must be from -1 to 1, not {self.min_similarity}.")
        require(not 0 < self.updates < self.rounds, "Each of the --rounds needs at least one of the --updates.")
        if self.select_all:
            require(not self.updates, "--select_all needs --updates 0, since it leaves no selector to train.")
            require(self.without != "selection", "Give either --select_all or --without selection.")

    def without_effect(self) -> dict[str, str]:
        unused = {"slow_loop": ["teacher", "loss"], "maintenance": ["maintenance_turns", "listed_records"]}
        reason = f"--without {self.without} takes that part away"
        return super().without_effect() | dict.fromkeys(unused.get(self.without or "", []), reason)

    def other_models(self) -> OtherModels:
        embedder: OtherModels = [(self.embedder, "embedder")]
        return [*embedder, (self.student, "frozen")] if self.updates and self.teacher == "frozen" else embedder


LAPTOP: dict[str, Any] = {  # these replace the defaults above if the student is a tiny model, or was trained from one
    "env": "chores",
    "env_args": {"mistakes": 6},
    "updates": 100,
    "tasks_per_update": 4,
    "max_turns": None,
    "max_new_tokens": 48,
    "history": "all",
    "max_context": 2048,
    "lr": 1e-4,
    "lora_rank": 0,
    "gradient_checkpointing": False,
    "parallel_episodes": 256,
    "eval_temperature": 0.7,
    "save_every": 50,
    "stream_tasks": 576,
    "wave": 48,
    "keep_trajectories": False,  # the tiny model cannot read them
    "embedder": "words",
    "min_similarity": 0.1,
    "maintain_every": 48,
    "listed_records": 6,
    "teacher": "frozen",  # in the arena, this does better than the paper's `current`
}

ROLES = ("select", "execute", "write", "maintain")
ALPHA = {"tip": 0.8, "skill": 1.0, "tool": 1.2, "trajectory": 0.9}  # by tier
USEFUL = 0.01  # a smaller value is no evidence that a record helps


# The fast loop's log, which is all that the slow loop learns from


@dataclass
class Experience:
    """One task of the stream. Records are named by their ids."""

    task: str
    group: str  # g: the type of the task
    goal: str
    retrieved: list[tuple[int, float]]  # the selector's candidates, with their similarities
    selected: list[int]
    steps: Trace = field(default_factory=list)
    success: bool = False
    written: list[int] = field(default_factory=list)
    fault: bool = False  # there was an environment error, so there is nothing to learn from this task
    reward: float | None = None  # the episode's. Where a log has none, it is 1 for success and else 0

    @property
    def query(self) -> str:
        """What the memory is searched with."""
        return f"{self.goal}\n{self.group}"


@dataclass
class Maintenance:
    """One dialogue of the maintainer."""

    after: int  # this many tasks of the stream
    snapshot: tuple[int, int]  # the memory before it, for `Memory.copy`: its last id, and how many were removed
    operations: Trace


@dataclass
class Log:
    """Of one pass of the fast loop."""

    tasks: list[Experience] = field(default_factory=list)
    maintenance: list[Maintenance] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # ROLE_replies, ROLE_unparsed, ROLE_overflows

    @property
    def played(self) -> list[Experience]:
        """The tasks that were rolled out without an environment error."""
        return [task for task in self.tasks if not task.fault]

    def count(self, role: str, episodes: list[Episode]) -> None:
        turns = turns_of(episodes)
        self.counts[f"{role}_replies"] += len(turns)
        self.counts[f"{role}_unparsed"] += sum(not turn.valid for turn in turns)
        self.counts[f"{role}_overflows"] += sum(episode.ending == "context_limit" for episode in episodes)


# The paper's equations


def confidence(times_selected: int) -> float:
    """gamma"""
    return 1 - 1 / math.sqrt(1 + times_selected)


def _reward(task: Experience) -> float:
    return float(task.success) if task.reward is None else task.reward


def attribution(tasks: list[Experience], tier_of: Callable[[int], str], by_outcome: bool = True) -> dict[int, float]:
    """V of each record that was selected. Without `by_outcome`, the ablation: only how often it was."""
    retrieved_for: dict[tuple[int, str], list[Experience]] = defaultdict(list)  # by record and group
    times_selected: Counter[int] = Counter()
    for task in tasks:
        for id, _ in task.retrieved:
            retrieved_for[id, task.group].append(task)
        times_selected.update(task.selected)

    advantages: dict[int, float] = defaultdict(float)  # A
    for (id, _), group_tasks in retrieved_for.items():
        selected = [_reward(task) for task in group_tasks if id in task.selected]  # the rewards of P
        passed_over = [_reward(task) for task in group_tasks if id not in task.selected]  # and of U
        if selected and passed_over:
            rho = len(selected) / (len(selected) + len(passed_over))
            advantages[id] += rho * (fmean(selected) - fmean(passed_over))

    values = {}
    for id, times in times_selected.items():
        advantage = advantages[id] if by_outcome else 1
        values[id] = ALPHA[tier_of(id)] * confidence(times) * advantage
    return values


def forward_kl(teacher: Tensor, student: Tensor) -> Tensor:
    """From log-probabilities, (tokens, vocabulary), to (tokens,)."""
    return kl_terms(teacher, student).sum(1)  # p_teacher * log(p_teacher / p_student), or 0 where p_teacher is 0


def capped_jsd(teacher: Tensor, student: Tensor, cap: float = 0.05) -> Tensor:
    """The loss of the authors' code: Jensen-Shannon, with a cap on each entry of the vocabulary."""
    mixture = log_mixture(teacher, student)  # the log of the two distributions' mean
    entries = (kl_terms(teacher, mixture) + kl_terms(student, mixture)) / 2  # (tokens, vocabulary)
    return entries.clamp(max=cap).sum(1)


# What the four roles share


class Decision(NamedTuple):
    """A logged decision that the slow loop may take anew, and what only the teacher then sees."""

    subject: Any  # the Experience, or the Maintenance
    hindsight: str = ""  # a maintainer's is made with its copy of the memory, when it is drawn


def section(heading: str, lines: list[str]) -> str:
    """A part of a prompt. With no lines it is empty, heading and all."""
    return "\n".join([heading, *lines]) if lines else ""


def joined(*sections: str) -> str:
    return "\n\n".join(text for text in sections if text)


def verdict(record: Record) -> str:
    """V, as a hindsight words it."""
    if record.value > USEFUL:
        effect = "helped"
    elif record.value < 0:
        effect = "hurt"
    else:
        effect = "showed no effect"
    return f"{effect} ({record.value:+.2f})"


# Role 1: select some of the retrieved records. In hindsight: the value of each.

SELECT = (
    "Choose the notes that will help with this task, and leave out any that could mislead. Reply with JSON alone, "
    'such as {"use": ["tip1", "skill2"]}. The list may be empty.'
)
FALLBACK = ("skill1", "skill2", "tip1", "tip2", "tool1", "trajectory1")  # if the selector's reply cannot be parsed


def labelled(memory: Memory, task: Experience) -> dict[str, Found]:
    """The candidates by tier and rank: tip1, tip2, skill1 and so on."""
    found = [Found(memory[id], similarity) for id, similarity in task.retrieved]
    candidates = {}
    for tier in ALPHA:
        of_tier = [hit for hit in found if hit.record.tier == tier]
        for rank, hit in enumerate(of_tier, 1):
            candidates[f"{tier}{rank}"] = hit
    return candidates


def select_prompt(memory: Memory, task: Experience) -> str:
    lines = [f"{label} ({hit.similarity:.2f}) {hit.record}" for label, hit in labelled(memory, task).items()]
    return joined(f"The task:\n{task.goal}", section("Notes, each with its similarity to the task:", lines), SELECT)


def select(
    cfg: Config, player: Player, memory: Memory, tasks: list[Experience], key: str, temperature: float
) -> list[Episode]:
    """Set `selected` for a batch of tasks, and return the dialogues. `key` seeds the samples."""
    if cfg.without == "selection":  # the five nearest of any tier. They become candidates, so that they get a value
        found = memory.nearest([task.query for task in tasks], 5, cfg.min_similarity)
        for task, hits in zip(tasks, found, strict=True):
            similarities = {record.id: similarity for record, similarity in hits}
            task.selected = list(similarities)
            task.retrieved = list((dict(task.retrieved) | similarities).items())
        return []
    if cfg.select_all:
        for task in tasks:
            task.selected = [id for id, _ in task.retrieved]
        return []
    asked = [task for task in tasks if task.retrieved]
    dialogues = player.ask([select_prompt(memory, task) for task in asked], f"{key}/select", temperature)
    for task, dialogue in zip(asked, dialogues, strict=True):
        labels = store.labels_in(store.object_in(dialogue.last_reply).get("use"))  # None if it is unparsable
        wanted = FALLBACK if labels is None else labels
        task.selected = [hit.record.id for label, hit in labelled(memory, task).items() if label in wanted]
        for turn in dialogue.turns:
            turn.valid = labels is not None
    return dialogues


def select_hindsight(memory: Memory, task: Experience) -> str:
    lines = [f"{label} {verdict(hit.record)}" for label, hit in labelled(memory, task).items()]
    return section("In hindsight, this is what the notes below did for success. Choose those that helped.", lines)


def _select_decisions(memory: Memory, tasks: list[Experience]) -> list[Decision]:
    """Those with a candidate that helped."""
    kept = [task for task in tasks if any(memory[id].value > USEFUL for id, _ in task.retrieved)]
    return [Decision(task, select_hindsight(memory, task)) for task in kept]


# Role 2: execute the task. In hindsight: the records that helped, and a solved task like it.
# The rest of its prompt, and its parser, are the environment's.

NOTES = "Notes from earlier tasks, which may be wrong:"


def notes(records: list[Record]) -> str:
    """They are prepended to the executor's prompt."""
    return section(NOTES, [f"- {record}" for record in records])


def _execute(player: Player, memory: Memory, tasks: list[Experience], key: str, temperature: float) -> list[Episode]:
    """Roll out each task once with its selected records. Note the outcome in the task, and in those records."""
    hints = [notes([memory[id] for id in task.selected]) for task in tasks]
    episodes = player.play_each([task.task for task in tasks], key, temperature, hints)
    for task, episode in zip(tasks, episodes, strict=True):
        task.steps = store.steps_of(player.pool.env, episode)
        task.success = episode.success
        task.reward = episode.reward
        task.fault = episode.ending == "fault"
        for id in task.selected:
            if not task.fault:
                memory[id].n_selected += 1
            if task.success:
                memory[id].n_success += 1
    return episodes


def execute_hindsight(selected: list[Record], near: list[Record], solved: Experience | None) -> str:
    """Up to 20 records: the selected ones that did any good, then the best of those that are near the task."""
    helped = [record for record in selected if record.value > 0]  # the paper's bar for what was selected
    useful = [record for record in near if record.value >= USEFUL]  # of the others, it drops those under 0.01
    useful.sort(key=lambda record: -record.value)
    distinct = {record.id: record for record in helped + useful}
    records = list(distinct.values())[:20]
    example = ""
    if solved:
        example = f"A task like this one was solved:\n{solved.goal}\n{store.transcript(solved.steps, shorten=False)}"
    return joined(notes(records), example)


def solved_examples(memory: Memory, tasks: list[Experience]) -> dict[str, Experience]:
    """By task: the shortest success at that very task, or else at the most similar one of its group, if any."""
    examples = {}
    for task in sorted(tasks, key=lambda task: -len(task.steps)):  # longest first, so that the shortest stays
        if task.success:
            examples[task.task] = task

    successes = list(examples.values())
    for group in sorted({task.group for task in successes}):
        solved = [task for task in successes if task.group == group]
        unsolved = [task for task in tasks if task.group == group and task.task not in examples]
        if unsolved:
            similarities = memory.similarities([task.query for task in unsolved], [task.query for task in solved])
            for task, nearest in zip(unsolved, similarities.argmax(1).tolist(), strict=True):
                examples[task.task] = solved[nearest]
    return examples


def _execute_decisions(cfg: Config, memory: Memory, tasks: list[Experience]) -> list[Decision]:
    """Those with any hindsight, whether they succeeded or failed. It draws on the 50 nearest records."""
    found = memory.nearest([task.query for task in tasks], 50, cfg.min_similarity)
    examples = solved_examples(memory, tasks)
    kept = []
    for task, hits in zip(tasks, found, strict=True):
        selected = [memory[id] for id in task.selected]
        near = [hit.record for hit in hits]
        hindsight = execute_hindsight(selected, near, examples.get(task.task))
        if hindsight:
            kept.append(Decision(task, hindsight))
    return kept


# Role 3: write new records, after a success or a failure. In hindsight: the value of what it wrote.

WRITE = (
    "What is worth remembering for later tasks? A tip is a fact or a warning, a skill is a procedure, and a tool is a "
    "command or piece of code to use again. Write at most three of each, or none. A key says when its note applies, "
    "and the body what to do. Keep the trajectory if it is a good example. Reply with JSON alone, in this form: "
    '{"tip": [{"key": "...", "body": "..."}], "skill": [], "tool": [], "keep_trajectory": false}'
)
WRITTEN_TIERS = ("tip", "skill", "tool")  # a trajectory is not written, only kept


def write_prompt(memory: Memory, task: Experience) -> str:
    selected = [memory[id] for id in task.selected]
    outcome = "succeeded" if task.success else "failed"
    attempt = store.transcript(task.steps)
    return joined(f"The task:\n{task.goal}", notes(selected), f"This attempt {outcome}:\n{attempt}", WRITE)


def records_in(reply: str, task: Experience) -> tuple[list[Record], bool]:
    """What a writer's reply adds, and whether it could be parsed. If not, a success still leaves its trajectory."""
    given = {name.removesuffix("s"): value for name, value in store.object_in(reply).items()}  # "tips" will do
    parsed = any(name in given for name in (*WRITTEN_TIERS, "keep_trajectory"))
    records = []
    for tier in WRITTEN_TIERS:
        records += store.notes_in(given.get(tier), tier, task.task, most=3)

    asked_to_keep = given.get("keep_trajectory") is True
    if asked_to_keep or (task.success and not parsed):
        tip_keys = [record.key for record in records if record.tier == "tip"]
        key = store.one_line([task.goal, *tip_keys], longest=2000)
        actions = store.text_in([action for action, _ in task.steps], longest=4000)
        outcome = "solved" if task.success else "failed"
        records.append(Record("trajectory", key, f"{outcome} by {actions}", source_task=task.task))
    return records, parsed


def write(
    cfg: Config, player: Player, memory: Memory, tasks: list[Experience], key: str, temperature: float
) -> list[Episode]:
    """Add to the memory what the model writes about a batch of tasks, and return the dialogues."""
    dialogues = player.ask([write_prompt(memory, task) for task in tasks], f"{key}/write", temperature)
    for task, dialogue in zip(tasks, dialogues, strict=True):
        records, parsed = records_in(dialogue.last_reply, task)
        for record in records:
            if cfg.keep_trajectories or record.tier != "trajectory":
                task.written.append(memory.add(record))
        for turn in dialogue.turns:
            turn.valid = parsed
    return dialogues


def write_hindsight(written: list[Record]) -> str:
    lines = [f"{record.tier} {verdict(record)} {record}" for record in written]
    return section("In hindsight, this is what came of the notes that you wrote here. Write what helped.", lines)


def _write_decisions(memory: Memory, tasks: list[Experience]) -> list[Decision]:
    """The best 30% of those that helped, by the mean value of what they wrote."""

    def score(task: Experience) -> float:
        return fmean(memory[id].value for id in task.written)

    helped = [task for task in tasks if task.written and score(task) > USEFUL]
    helped.sort(key=lambda task: -score(task))
    count = math.ceil(len(helped) * 30 / 100)
    return [Decision(task, write_hindsight([memory[id] for id in task.written])) for task in helped[:count]]


# Role 4: maintain the memory, in a dialogue. In hindsight: the value and use of each record, and which are alike.

MAINTAIN = (
    "Keep this memory small and right: merge what is said twice, and delete what is wrong or of no use. Reply with "
    'one operation at a time, as JSON alone: {"op": "lookup", "query": "..."} shows the nearest records in full, '
    '{"op": "merge", "ids": [1, 2], "key": "...", "body": "..."} replaces two of one tier by a new one, '
    '{"op": "delete", "id": 1} removes one, and {"op": "done"} ends your work.\n\n'
    'Which operation comes first? Do not explain it. Reply with one line of JSON that begins with {"op":'
)
_JSON_ALONE = (  # after a reply that begins with prose
    '\n\nReply with one new operation, as JSON alone, such as {"op": "lookup", "query": "..."} or {"op": "done"}.'
)


def newest(cfg: Config, memory: Memory) -> list[Record]:
    """The records that the maintainer's prompt lists, newest first."""
    return list(islice(reversed(memory.records.values()), cfg.listed_records))


def maintain_prompt(cfg: Config, memory: Memory, recent: list[Experience]) -> str:
    outcomes = []
    for task in recent:
        if not task.fault:
            outcome = "solved" if task.success else "failed"
            outcomes.append(f"{outcome}: {store.one_line(task.goal, longest=200)}")
    listed = []
    for record in newest(cfg, memory):
        listed.append(f"{record.id} {record.tier}: {store.one_line(record.key, longest=200)}")
    return joined(section("The latest tasks:", outcomes), section("The newest records:", listed), MAINTAIN)


def operate(memory: Memory, reply: str) -> tuple[str, bool]:
    """Parse and carry out one of the maintainer's replies. Returns the answer, and whether it could be done."""
    given = store.object_in(reply)
    operation = store.one_line(given.get("op")).lower()
    query = store.one_line(given.get("query"))
    named = given.get("ids", [given.get("id")])
    named = [str(id) for id in named] if isinstance(named, list) else []  # 7 and "7" are the same id
    records = [record for record in memory.records.values() if str(record.id) in named]

    if operation == "done":
        return "", True
    if operation == "lookup" and query:
        (hits,) = memory.nearest([query], count=5)
        lines = [f"{record.id} {record.tier}: {record}" for record, _ in hits]
        return section("The nearest records:", lines) or "The memory is empty.", True
    if operation == "delete":
        if not len(named) == len(records) == 1:
            return "Error: delete takes the id of one record that exists.", False
        memory.remove(records[0].id)
        return "It is deleted.", True
    if operation == "merge":
        merged = []  # the new record, if the reply gives one
        if len(named) == len(records) == 2 and records[0].tier == records[1].tier:
            merged = store.notes_in(given, records[0].tier, f"a merge of [{', '.join(named)}]", most=1)
        if not merged:
            return "Error: merge takes the ids of two records of one tier, a key and a body.", False
        for record in records:
            memory.remove(record.id)
        return f"They are now record {memory.add(merged[0])}.", True
    return "Error: that is none of the four operations.", False


def maintain(
    cfg: Config, player: Player, memories: list[Memory], prompts: list[str], key: str, temperature: float
) -> list[Episode]:
    """A dialogue over each of the memories, side by side. Every rank carries out every operation."""
    dialogues = [Episode("", prompt) for prompt in prompts]
    for number in range(cfg.maintenance_turns):
        player.talk(dialogues, f"{key}/{number}", temperature)  # adds a turn to each that has not ended
        for memory, dialogue in zip(memories, dialogues, strict=True):
            if len(dialogue.turns) > number:
                turn = dialogue.turns[number]
                turn.observation, turn.valid = operate(memory, turn.text)
                if not turn.observation:  # only "done" gets no answer
                    dialogue.ending = "done"
                elif len(after_reasoning(turn.text).partition("{")[0].split()) > 3:  # words before any JSON
                    turn.observation += _JSON_ALONE
    return dialogues


def maintain_hindsight(cfg: Config, memory: Memory) -> str:
    """Of the listed records only. If it saw others, the teacher would teach the student to guess ids."""
    listed = newest(cfg, memory)
    lines = []
    for record in sorted(listed, key=lambda record: record.value):
        gamma = confidence(record.n_selected)
        lines.append(f"{record.id} {verdict(record)}, confidence {gamma:.2f}, used {record.n_selected} times")

    keys = [record.key for record in listed]
    similarities = memory.similarities(keys, keys).tolist()
    pairs = []
    for (i, newer), (j, older) in combinations(enumerate(listed), 2):
        if newer.tier == older.tier:
            pairs.append((round(similarities[i][j], 2), older.id, newer.id))
    pairs.sort(key=lambda pair: (-pair[0], pair))  # ties go by id
    closest = [f"{first} and {second} ({similarity:.2f})" for similarity, first, second in pairs[:10]]
    return joined(section("In hindsight, what records did for success:", lines), section("The most alike:", closest))


# The fast loop: the weights are frozen, and the memory changes


def _retrieve(cfg: Config, player: Player, memory: Memory, task_ids: list[str]) -> list[Experience]:
    """Begin each task's entry in the log, with the nearest records of each tier as its candidates."""
    tasks = []
    for task_id, goal in zip(task_ids, player.goals(task_ids), strict=True):
        tasks.append(Experience(task_id, player.pool.env.task_type(task_id), goal, retrieved=[], selected=[]))
    found = memory.nearest([task.query for task in tasks], cfg.retrieved, cfg.min_similarity, by_tier=True)
    for task, hits in zip(tasks, found, strict=True):
        task.retrieved = [(record.id, similarity) for record, similarity in hits]
    return tasks


def fast_loop(
    cfg: Config, player: Player, memory: Memory, log: Log, stream: list[str], name: str, temperature: float
) -> Iterator[list[Episode]]:
    """Resume from where `log` ends, adding to it and to `memory`. Yields the episodes of each batch of tasks."""
    while len(log.tasks) < len(stream):
        start = len(log.tasks)
        until_maintenance = cfg.maintain_every - start % cfg.maintain_every
        end = start + min(cfg.wave, until_maintenance)
        key = f"{name}/{start}"  # seeds this batch's samples
        tasks = _retrieve(cfg, player, memory, stream[start:end])

        dialogues = select(cfg, player, memory, tasks, key, temperature)
        log.count("select", dialogues)

        episodes = _execute(player, memory, tasks, key, temperature)
        log.count("execute", episodes)

        dialogues = write(cfg, player, memory, [task for task in tasks if not task.fault], key, temperature)
        log.count("write", dialogues)
        log.tasks += tasks

        if len(log.tasks) % cfg.maintain_every == 0 and memory.records and cfg.without != "maintenance":
            snapshot = memory.snapshot()
            prompt = maintain_prompt(cfg, memory, log.tasks[-cfg.maintain_every :])
            (dialogue,) = maintain(cfg, player, [memory], [prompt], f"{key}/maintain", temperature)
            log.count("maintain", [dialogue])
            operations = [(turn.text, turn.observation) for turn in dialogue.turns]
            log.maintenance.append(Maintenance(len(log.tasks), snapshot, operations))
        yield episodes


def assign_values(cfg: Config, memory: Memory, log: Log) -> None:
    """Attribution, once the stream has ended. Where this log gives a record 0, it keeps its earlier value."""
    values = attribution(log.played, lambda id: memory[id].tier, by_outcome=cfg.without != "attribution")
    for id, value in values.items():
        if value != 0:
            memory[id].value = value


# The slow loop: logged decisions are taken anew, and the weights change


def decisions(cfg: Config, memory: Memory, log: Log) -> dict[str, list[Decision]]:
    """By role, those that the hindsight has something to say about."""
    tasks = log.played
    pools = {
        "select": [] if cfg.without == "selection" else _select_decisions(memory, tasks),
        "execute": _execute_decisions(cfg, memory, tasks),
        "write": [] if cfg.without == "writing" else _write_decisions(memory, tasks),
        "maintain": [Decision(maintenance) for maintenance in log.maintenance],
    }
    ranks.say("Decisions to learn from: " + ", ".join(f"{role} {len(pool)}" for role, pool in pools.items()))
    return pools


class Sample(NamedTuple):
    episode: Episode  # a decision that the student took anew, without hindsight
    hindsight: str


def sample(
    cfg: Config, player: Player, memory: Memory, log: Log, role: str, drawn: list[Decision], key: str
) -> list[Sample]:
    """Take one role's decisions anew, on-policy. The training memory does not change."""
    subjects = [decision.subject for decision in drawn]
    hindsights = [decision.hindsight for decision in drawn]
    if role == "select":
        episodes = player.ask([select_prompt(memory, task) for task in subjects], key, cfg.temperature)
    elif role == "execute":  # with no memory
        episodes = player.play_each([task.task for task in subjects], key, cfg.temperature)
    elif role == "write":
        episodes = player.ask([write_prompt(memory, task) for task in subjects], key, cfg.temperature)
    else:  # each maintainer works on its own copy of the memory as it was then
        copies = [memory.copy(maintenance.snapshot) for maintenance in subjects]
        hindsights = [maintain_hindsight(cfg, copy) for copy in copies]
        prompts = []
        for maintenance, copy in zip(subjects, copies, strict=True):
            recent = log.tasks[maintenance.after - cfg.maintain_every : maintenance.after]
            prompts.append(maintain_prompt(cfg, copy, recent))
        episodes = maintain(cfg, player, copies, prompts, key, cfg.temperature)

    samples = [Sample(episode, hindsight) for episode, hindsight in zip(episodes, hindsights, strict=True)]
    return [taken for taken in samples if taken.episode.ending != "fault"]  # without environment errors


def learn(cfg: Config, student: Student, teacher: Policy, samples: dict[str, list[Sample]]) -> int:
    """Minimise L. Returns how many samples were left out, since they exceed --max_context."""
    # 1. Put each sample's replies after the teacher's prompts, which begin with the hindsight.
    with_hindsight: dict[Turn, Turn] = {}  # for each of the student's turns, the teacher's
    kept: dict[str, list[Episode]] = {role: [] for role in samples}
    for role, drawn in samples.items():
        for episode, hindsight in drawn:
            view = teacher.view([episode], [hindsight])
            if view and all(len(turn.prompt) + len(turn.reply) <= cfg.max_context for turn in view.values()):
                kept[role].append(episode)
                with_hindsight |= view
        if len(kept[role]) < len(drawn):
            ranks.say(f"Warning: {len(drawn) - len(kept[role])} {role} samples exceed --max_context, and are left out.")
    episodes = flatten(list(kept.values()))

    # 2. Weigh the tokens, so that a role's weighted sum is its mean over samples of the mean over tokens.
    weights = {role: defaultdict[Turn, float](float) for role in samples}  # 0 for the turns of other roles
    for role in samples:
        for episode in kept[role]:
            tokens = sum(len(turn.reply) for turn in episode.turns)
            for turn in episode.turns:
                weights[role][turn] = 1 / (tokens * len(kept[role]))

    # 3. Step. With n minibatches (by default 1), each holds about 1/n of L, so its loss is multiplied by n.
    n = len(split_minibatches(episodes, cfg.minibatch_turns))
    divergence = forward_kl if cfg.loss == "kl" else capped_jsd
    for minibatch in student.minibatches(episodes):  # split over all ranks; one optimiser step each
        for batch in minibatch:
            # The teacher's distributions at the same reply tokens, after its own prompts and without gradients
            teacher_prediction = teacher.predict_instead(batch, with_hindsight)
            token_loss = token_divergence(teacher_prediction, student.predict(batch), divergence)  # (reply tokens,)
            role_losses = {f"{role}_loss": n * batch.per_token(weights[role]) @ token_loss for role in samples}
            loss = torch.stack(list(role_losses.values())).sum()
            student.backward(loss, retain_graph=False, **role_losses)
        student.step()
    return sum(len(drawn) for drawn in samples.values()) - len(episodes)


def round_and_step(cfg: Config, update: int) -> tuple[int, int, int]:
    """An update's round (from 1), its step in that round (from 0), and the round's steps. Rounds share the updates."""
    rounds = [done * cfg.rounds // cfg.updates + 1 for done in range(cfg.updates)]  # of each update
    round_number = rounds[update - 1]
    return round_number, update - 1 - rounds.index(round_number), rounds.count(round_number)


def learning_rate(cfg: Config, update: int) -> float:
    """In each round, a linear warm-up over 5% of the steps, and then a cosine that ends just above 0."""
    _, step, steps = round_and_step(cfg, update)
    warm_up = math.ceil(0.05 * steps)
    if step < warm_up:
        return cfg.lr * (step + 1) / warm_up
    return cfg.lr * (1 + math.cos(math.pi * (step + 1 - warm_up) / (steps + 1 - warm_up))) / 2


# The bookkeeping of a round: checkpoints, the report, and evaluation


@dataclass
class Evolver:
    """The training memory, and the log of the present round. Each round has a file in the checkpoint's folder."""

    memory: Memory
    log: Log = field(default_factory=Log)
    reports: list[dict[str, Any]] = field(default_factory=list)  # one for each round whose fast loop is over

    def save(self, run: Run, round_number: int) -> None:
        if ranks.RANK == 0:
            stored = list(self.memory.records.values())
            archive = list(self.memory.archive.values())
            store.write(run.folder / "memory.jsonl", stored)
            store.write(run.folder / "archive.jsonl", archive)
            saved = dict(format=files.FORMAT, stored=stored, archive=archive, log=self.log, reports=self.reports)
            (run.folder / "checkpoint").mkdir(exist_ok=True)
            folder.write(run.folder / f"checkpoint/round-{round_number}.json", json.dumps(saved, default=vars))

    def restore(self, run_folder: Path, round_number: int) -> bool:
        """Returns whether that round has a file."""
        file = run_folder / f"checkpoint/round-{round_number}.json"
        if not ranks.broadcast(file.exists()):  # all ranks go by what rank 0 sees
            return False
        saved = files.read_json(file)
        stored = [Record(**record) for record in saved["stored"]]
        archive = [Record(**record) for record in saved["archive"]]
        self.memory = Memory(self.memory.embed, stored, archive)
        tasks = [Experience(**task) for task in saved["log"]["tasks"]]
        maintenance = [Maintenance(**dialogue) for dialogue in saved["log"]["maintenance"]]
        self.log = Log(tasks, maintenance, Counter(saved["log"]["counts"]))
        self.reports = saved["reports"]
        return True


def load_memory(cfg: Config) -> Memory:
    """That of --memory, or an empty one."""
    stored = store.read(Path(cfg.memory).expanduser(), list(ALPHA)) if cfg.memory else []
    return Memory(embedder(cfg.embedder), stored)


def start_or_resume(cfg: Config, run: Run) -> Evolver:
    """The state in the round of the last checkpoint, or that of a new run."""
    require(run.splits.get("train") or cfg.without != "slow_loop", f"{cfg.env} has no split named 'train'.")
    uses_memory = cfg.updates or cfg.without == "slow_loop" or cfg.eval_from_memory
    require(uses_memory or not cfg.memory, "To evaluate from --memory, add --eval_from_memory true.")
    done = run.saved_update()
    round_number = round_and_step(cfg, done)[0] if done else 1
    state = Evolver(Memory(embedder(cfg.embedder)))
    if state.restore(run.folder, round_number):
        return state
    require(not done, f"checkpoint/round-{round_number}.json is missing. Restore it, or give another --out.")
    return Evolver(load_memory(cfg))


def run_stream(cfg: Config, run: Run, player: Player, state: Evolver, round_number: int) -> None:
    """`fast_loop` over a round's training tasks, from its last checkpoint on, with a progress bar."""
    if not state.restore(run.folder, round_number):
        state.log = Log()
    stream = run.tasks(round_number, count=cfg.stream_tasks)
    bar = tqdm(desc=f"round {round_number}", initial=len(state.log.tasks), total=len(stream), disable=ranks.RANK > 0)
    with player.awake(), bar:
        batches = fast_loop(cfg, player, state.memory, state.log, stream, str(round_number), cfg.temperature)
        for batches_done, episodes in enumerate(batches, 1):
            bar.set_postfix(success=success_rate(episodes), records=len(state.memory.records), refresh=False)
            bar.update(len(episodes))
            if cfg.save_every and batches_done % cfg.save_every == 0:
                state.save(run, round_number)


def report_and_save(run: Run, state: Evolver, round_number: int) -> None:
    """Say how a round's fast loop went, in the terminal, report.html and result.json."""
    if len(state.reports) >= round_number:  # this was done before the run was resumed
        return
    ranked = sorted(state.memory.records.values(), key=lambda record: -record.value)
    table: list[list[Any]] = [["value V", "selected", "successes", "tier", "record"]]
    for record in ranked[:20] + ranked[20:][-10:]:
        table.append([round(record.value, 3), record.n_selected, record.n_success, record.tier, str(record)])
    caption = f"Of {len(ranked)} records, the 20 of highest value and the 10 of lowest. memory.jsonl has them all."
    run.picture("The memory", caption, table=table)

    success = fmean([task.success for task in state.log.played] or [0])
    valued = fmean([record.value != 0 for record in ranked] or [0])
    ranks.say(f"The fast loop's success was {success:.1%}. Of its {len(ranked)} records, {valued:.0%} have a value.")
    counts = state.log.counts
    parse_rates = {}
    for role in ROLES:
        replies = counts[f"{role}_replies"]
        if replies:
            parse_rates[role] = 1 - counts[f"{role}_unparsed"] / replies
            ranks.say(f"{role}: {parse_rates[role]:.0%} of {replies} replies could be used.")
        if counts[f"{role}_overflows"]:
            ranks.say(f"Warning: {counts[f'{role}_overflows']} prompts to {role} exceeded --max_context.")
    report = {"success": success, "records": len(ranked), "valued": valued, "parse_rates": parse_rates, **counts}
    state.reports.append(report)
    state.save(run, round_number)


def evaluate_stream(
    cfg: Config, player: Player, state: Evolver, stream: list[str], key: str
) -> tuple[list[Episode], Counter[str]]:
    """The fast loop over held-out tasks, with a memory of its own."""
    copies = [replace(record) for record in state.memory.records.values()] if cfg.eval_from_memory else []
    log = Log()
    cfg = replace(cfg, wave=cfg.eval_wave or cfg.wave)
    batches = fast_loop(cfg, player, Memory(state.memory.embed, copies), log, stream, key, cfg.eval_temperature)
    return flatten(list(batches)), log.counts


def evaluation_agent(cfg: Config, player: Player, run_folder: Path | None) -> Stream:
    """The agent of a run's own evaluation, for tools.evaluate. Its training memory is the run's, or else --memory."""
    if not cfg.eval_from_memory:
        cfg = replace(cfg, memory=None)
    elif run_folder and (run_folder / "memory.jsonl").is_file():
        cfg = replace(cfg, memory=str(run_folder / "memory.jsonl"))
    return partial(evaluate_stream, cfg, player, Evolver(load_memory(cfg)))


# Both loops together


def train(cfg: Config) -> Result:
    with Run(cfg, __file__, extendable=False) as run:
        state = start_or_resume(cfg, run)  # holds the memory and the log
        student, player = run.load()
        teacher = run.reference() if cfg.updates and cfg.teacher == "frozen" else student
        if cfg.without == "slow_loop":  # there are no updates, but the stream still builds memory.jsonl
            run.create()
            for round_number in range(1, cfg.rounds + 1):
                run_stream(cfg, run, player, state, round_number)
                assign_values(cfg, state.memory, state.log)
                report_and_save(run, state, round_number)

        pools: dict[str, list[Decision]] = {}
        evaluate = partial(evaluate_stream, cfg, player, state)  # `run.updates` calls it before and after training
        for update in run.updates(evaluate, lr=partial(learning_rate, cfg)):
            round_number, step, _ = round_and_step(cfg, update)
            if step == 0 or not pools:  # a new round, or a resumed one
                run_stream(cfg, run, player, state, round_number)  # the fast loop
                assign_values(cfg, state.memory, state.log)  # V
                report_and_save(run, state, round_number)
                pools = decisions(cfg, state.memory, state.log)

            # The slow loop: take some logged decisions of each role anew, and distil the hindsight on them.
            samples = {}
            with player.awake():
                for role, pool in pools.items():
                    seed = f"{cfg.seed}/{round_number}/{role}"
                    chosen = in_epochs(pool, step, cfg.tasks_per_update, seed) if pool else []
                    drawn = [decision for decision in chosen for _ in range(cfg.group_size)]
                    samples[role] = sample(cfg, player, state.memory, state.log, role, drawn, f"{update}/{role}")
            for role in ROLES:
                for episode, hindsight in samples[role][:1]:
                    run.show(episode, teacher, hint=hindsight, label=role)
            left_out = learn(cfg, student, teacher, samples)

            # Success is the executor's, with no memory. A round's first update also counts its fast loop's steps.
            episodes = [taken.episode for taken in samples["execute"]]
            fast_steps = sum(len(task.steps) for task in state.log.tasks) if step == 0 else 0
            event = f"round {round_number}" if step == 0 else None
            run.log(episodes, event, left_out=left_out, env_steps=fast_steps + len(turns_of(episodes)))

        fast_rollouts = len(state.reports) * cfg.stream_tasks
        slow_rollouts = run.saved_update() * cfg.tasks_per_update * cfg.group_size
        return run.finish(rounds=state.reports, rollouts=fast_rollouts + slow_rollouts)


if __name__ == "__main__":
    main(train, Config, LAPTOP)
