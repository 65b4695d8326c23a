"""OPD-Evolver: an agent that learns to select, use, write and maintain its memory (arXiv:2606.17628).

One model plays four roles. In the *fast loop* its weights are frozen. For each task of a stream it retrieves records,
*selects* some, *executes* the task with them, and *writes* new ones; every 30 tasks it *maintains* the store. The log
then gives each record m a value, from the tasks of each group g that selected it (P) or passed over it (U):

    A(m) = sum over g of |P| / (|P| + |U|) * (mean reward over P - mean reward over U)
    V(m) = alpha[tier] * gamma(m) * A(m)                    gamma(m) = 1 - 1 / sqrt(1 + times selected)

In the *slow loop* the model takes logged decisions anew. The *teacher*, which is the same model, scores those replies
with *hindsight* in its prompt: the values, or for the executor, which now has no memory, the records that helped.

    L = sum over the four roles of mean over samples of mean over tokens of KL(teacher || student)

Where the paper is silent or we depart from it:
- Prompts, the JSON formats and all limits of maintenance are our own. The reward is 1 for success, and else 0.
- The tasks of a wave see the same memory, and are sampled together. `--wave 1` is the paper's order.
- Nothing is sampled with top-k or top-p, and there is no dropout. Prompts keep the last 4 turns of an episode.
- The log keeps the first 300 characters of an observation. The maintainer's teacher is told only of the records that
  its prompt lists. A sample that outgrows --max_context with its hindsight is counted and left out, never cut.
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
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from common import ranks
from common.episodes import Episode, Turn, flatten, success_rate, turns_of
from common.logits import token_divergence
from common.packing import split_minibatches
from common.policy import Policy, Student
from common.privileged import memory as store
from common.privileged.embedding import Embed, embedder
from common.privileged.memory import Found, Memory, Record, Step
from common.rollouts import Player
from common.run import Run, folder, in_epochs, main
from common.settings import Settings, require


@dataclass
class Config(Settings):
    """Run a stream of tasks with a memory, value each record, and distil that hindsight into all four roles."""

    student: str = "tiny-evolver"  # a hub id, a folder, a run folder, or a short name such as Qwen3-4B-Instruct-2507
    updates: int = 300  # of the slow loop, over all rounds; 0 only evaluates
    tasks_per_update: int = 16  # logged decisions of each role
    group_size: int = 1  # new samples of each decision
    max_turns: int | None = 40  # null is the environment's own limit
    max_new_tokens: int = 1024  # in one reply, of any role
    history: int | Literal["all"] = 4  # earlier turns that the executor's prompt keeps
    max_context: int = 16384  # no prompt and full reply is longer, the teacher's included
    lr: float = 1e-5  # AdamW's highest learning rate: each round warms up for 5%, then falls along a cosine
    minibatch_turns: int = 100_000  # about this many turns in an optimiser step: by default, one step an update
    lora_rank: int = 32  # 0 trains all weights
    eval_every: int = 0  # updates between evaluations; 0 evaluates only before and after
    eval_samples: int = 3  # streams through each held-out split, each in its own order
    eval_temperature: float = 0.0  # of all four roles; 0 is greedy
    save_every: int = 10  # updates between checkpoints, and waves between saves of the fast loop; 0: only at the ends

    rounds: int = 1  # of the fast loop and then the slow loop
    stream_tasks: int = 7000  # in one round's fast loop; the training split is repeated if it has fewer
    wave: int = 30  # tasks that run side by side, with the same memory; a wave also ends where maintenance is due
    eval_wave: int | None = None  # the same in evaluation (default: --wave)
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "rounds", "stream_tasks", "wave", "retrieved", "maintain_every", "maintenance_turns")
        self.at_least(1, "listed_records", "eval_wave")
        require(-1 <= self.min_similarity <= 1, f"--min_similarity must be from -1 to 1, not {self.min_similarity}.")
        if self.without == "slow_loop":
            self.updates = 0
        require(not 0 < self.updates < self.rounds, "Each of the --rounds needs at least one of the --updates.")
        used = self.updates or self.without == "slow_loop" or self.eval_from_memory
        require(used or not self.memory, "Evaluation starts with no memory. To use yours, add --eval_from_memory true.")


LAPTOP: dict[str, Any] = {
    "env": "chores",
    "env_args": {"mistakes": 6},
    "updates": 20,
    "tasks_per_update": 8,
    "max_turns": None,
    "max_new_tokens": 48,
    "history": "all",
    "max_context": 2048,
    "lr": 4e-4,
    "lora_rank": 0,
    "gradient_checkpointing": False,
    "parallel_episodes": 256,
    "eval_temperature": 0.7,
    "save_every": 50,
    "stream_tasks": 1440,
    "wave": 48,
    "eval_wave": 12,
    "keep_trajectories": False,  # the tiny model cannot read them
    "embedder": "words",
    "min_similarity": 0.1,
    "maintain_every": 48,
    "listed_records": 6,
}

ROLES = ("select", "execute", "write", "maintain")
ALPHA = {"tip": 0.8, "skill": 1.0, "tool": 1.2, "trajectory": 0.9}  # by tier
WRITTEN_TIERS = ("tip", "skill", "tool")
FALLBACK = ("skill1", "skill2", "tip1", "tip2", "tool1", "trajectory1")  # if the selector's reply cannot be read
USEFUL = 0.01  # a value up to this is no evidence that a record helps

NOTES = "Notes from earlier tasks, which may be wrong:"
SELECT = (
    "Choose the notes that will help with this task, and leave out any that could mislead. Reply with JSON alone, "
    'such as {"use": ["tip1", "skill2"]}. The list may be empty.'
)
WRITE = (
    "What is worth remembering for later tasks? A tip is a fact or a warning, a skill is a procedure, and a tool is a "
    "command or piece of code to use again. Write at most three of each, or none. A key says when its note applies, "
    "and the body what to do. Keep the trajectory if it is a good example. Reply with JSON alone, in this form: "
    '{"tip": [{"key": "...", "body": "..."}], "skill": [], "tool": [], "keep_trajectory": false}'
)
MAINTAIN = (
    "Keep this memory small and right: merge what is said twice, and delete what is wrong or of no use. Reply with "
    'one operation at a time, as JSON alone: {"op": "lookup", "query": "..."} shows the nearest records in full, '
    '{"op": "merge", "ids": [1, 2], "key": "...", "body": "..."} replaces two of one tier by a new one, '
    '{"op": "delete", "id": 1} removes one, and {"op": "done"} ends your work.'
)


@dataclass
class Experience:
    """One task of the stream. Records are named by their ids."""

    task: str
    group: str
    goal: str
    retrieved: list[tuple[int, float]]  # with their similarities
    selected: list[int]
    steps: list[Step] = field(default_factory=list)
    success: bool = False
    written: list[int] = field(default_factory=list)
    fault: bool = False  # the environment broke, so there is nothing to learn from it

    @property
    def query(self) -> str:
        return f"{self.goal}\n{self.group}"


@dataclass
class Maintenance:
    after: int  # this many tasks of the stream
    snapshot: tuple[int, int]  # of the memory before it
    operations: list[Step]


@dataclass
class Log:
    """Of one pass of the fast loop."""

    tasks: list[Experience] = field(default_factory=list)
    maintenance: list[Maintenance] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # ROLE_replies, ROLE_unparsed, ROLE_overflows

    @property
    def played(self) -> list[Experience]:
        return [task for task in self.tasks if not task.fault]

    def count(self, role: str, episodes: list[Episode]) -> None:
        turns = turns_of(episodes)
        self.counts.update({f"{role}_replies": len(turns), f"{role}_unparsed": sum(not t.valid for t in turns)})
        self.counts[f"{role}_overflows"] += sum(episode.ending == "context_limit" for episode in episodes)


# The paper's equations


def confidence(times_selected: int) -> float:
    """gamma"""
    return 1 - 1 / math.sqrt(1 + times_selected)


def attribution(tasks: list[Experience], tier_of: Callable[[int], str], by_outcome: bool = True) -> dict[int, float]:
    """V of each record that was selected. Without `by_outcome`, the ablation: only how often it was."""
    rewards: dict[tuple[int, str], tuple[list[bool], list[bool]]] = defaultdict(lambda: ([], []))
    for task in tasks:
        for id, _ in task.retrieved:
            rewards[id, task.group][id not in task.selected].append(task.success)
    advantage: dict[int, float] = defaultdict(float)
    for (id, _), (selected, passed_over) in rewards.items():
        if selected and passed_over:
            rho = len(selected) / (len(selected) + len(passed_over))
            advantage[id] += rho * (fmean(selected) - fmean(passed_over))
    times = Counter(id for task in tasks for id in task.selected)
    return {id: ALPHA[tier_of(id)] * confidence(n) * (advantage[id] if by_outcome else 1) for id, n in times.items()}


def forward_kl(teacher: Tensor, student: Tensor) -> Tensor:
    """From log-probabilities, (tokens, vocabulary), to (tokens,)."""
    return (teacher.exp() * (teacher - student)).sum(1)


def capped_jsd(teacher: Tensor, student: Tensor, cap: float = 0.05) -> Tensor:
    """The loss of the authors' code: Jensen-Shannon, with a cap on each entry of the vocabulary."""
    middle = torch.logaddexp(teacher, student) - math.log(2)
    return ((teacher.exp() * (teacher - middle) + student.exp() * (student - middle)) / 2).clamp(max=cap).sum(1)


def learning_rate(peak: float, step: int, steps: int) -> float:
    """`step` counts from 0."""
    warm_up = math.ceil(0.05 * steps)
    fallen = max(step + 1 - warm_up, 0) / (steps + 1 - warm_up)
    return peak * min((step + 1) / warm_up, 1) * (1 + math.cos(math.pi * fallen)) / 2


# The four roles: what each is shown, and how its reply is read


def section(heading: str, lines: list[str]) -> str:
    return "\n".join([heading, *lines]) if lines else ""


def joined(*sections: str) -> str:
    return "\n\n".join(filter(None, sections))


def labelled(memory: Memory, task: Experience) -> dict[str, Found]:
    """The candidates by tier and rank: tip1, tip2, skill1 and so on."""
    found = [Found(memory[id], similarity) for id, similarity in task.retrieved]
    by_tier = {tier: [hit for hit in found if hit.record.tier == tier] for tier in ALPHA}
    return {f"{tier}{rank}": hit for tier, hits in by_tier.items() for rank, hit in enumerate(hits, 1)}


def select_prompt(memory: Memory, task: Experience) -> str:
    lines = [f"{label} ({hit.similarity:.2f}) {hit.record}" for label, hit in labelled(memory, task).items()]
    return joined(f"The task:\n{task.goal}", section("Notes, each with its similarity to the task:", lines), SELECT)


def selection_in(reply: str) -> list[str] | None:
    return store.labels_in(store.object_in(reply).get("use"))


def notes(records: list[Record]) -> str:
    """They head the executor's prompt."""
    return section(NOTES, [f"- {record}" for record in records])


def write_prompt(memory: Memory, task: Experience) -> str:
    attempt = f"This attempt {'succeeded' if task.success else 'failed'}:\n{store.transcript(task.steps)}"
    return joined(f"The task:\n{task.goal}", notes([memory[id] for id in task.selected]), attempt, WRITE)


def records_in(reply: str, task: Experience) -> tuple[list[Record], bool]:
    """What a writer's reply adds, and whether it could be read. If not, a win still leaves its trajectory."""
    given = {name.removesuffix("s"): value for name, value in store.object_in(reply).items()}  # "tips" will do
    parsed = bool(given.keys() & {*WRITTEN_TIERS, "keep_trajectory"})
    records = [record for tier in WRITTEN_TIERS for record in store.notes_in(given.get(tier), tier, task.task, 3)]
    keep_trajectory = given.get("keep_trajectory") is True if parsed else task.success
    if keep_trajectory:
        key = store.one_line([task.goal, *(record.key for record in records if record.tier == "tip")], 2000)
        body = store.text_in([action for action, _ in task.steps], 4000)
        outcome = "solved" if task.success else "failed"
        records.append(Record("trajectory", key, f"{outcome} by {body}", source_task=task.task))
    return records, parsed


def newest(cfg: Config, memory: Memory) -> list[Record]:
    return list(islice(reversed(memory.records.values()), cfg.listed_records))


def maintain_prompt(cfg: Config, memory: Memory, recent: list[Experience]) -> str:
    outcomes = [f"{'solved' if t.success else 'failed'}: {store.one_line(t.goal, 200)}" for t in recent if not t.fault]
    listed = [f"{record.id} {record.tier}: {store.one_line(record.key, 200)}" for record in newest(cfg, memory)]
    return joined(section("The latest tasks:", outcomes), section("The newest records:", listed), MAINTAIN)


def operate(memory: Memory, reply: str) -> tuple[str, bool]:
    """Carry out one of the maintainer's replies. Returns the answer, and whether it could be done."""
    given = store.object_in(reply)
    operation, query = store.one_line(given.get("op")).lower(), store.one_line(given.get("query"))
    named = given.get("ids", [given.get("id")])
    ids = [int(id) for id in map(str, named if type(named) is list else []) if id.isdecimal() and len(id) < 12]
    known = [memory.records[id] for id in dict.fromkeys(ids) if id in memory.records]
    if operation == "done":
        return "", True
    if operation == "lookup" and query:
        lines = [f"{record.id} {record.tier}: {record}" for record, _ in memory.nearest([query], 5)[0]]
        return section("The nearest records:", lines) or "The memory is empty.", True
    if operation == "delete":
        if not len(known) == len(ids) == 1:
            return "Error: delete takes the id of one record that exists.", False
        memory.remove(ids[0])
        return "It is deleted.", True
    if operation == "merge":
        merged = store.notes_in(given, known[0].tier if known else "", f"a merge of {ids}", 1)
        if not (merged and len(known) == len(ids) == 2 and known[0].tier == known[1].tier):
            return "Error: merge takes the ids of two records of one tier, a key and a body.", False
        for id in ids:
            memory.remove(id)
        return f"They are now record {memory.add(merged[0])}.", True
    return "Error: that is none of the four operations.", False


def maintain(
    cfg: Config, player: Player, memories: list[Memory], prompts: list[str], key: str, temperature: float
) -> list[Episode]:
    """A dialogue over each of the memories, side by side. Every rank carries out every operation."""
    dialogues = [Episode("", prompt) for prompt in prompts]
    for number in range(cfg.maintenance_turns):
        player.talk(dialogues, f"{key}/{number}", temperature)
        for memory, dialogue in zip(memories, dialogues, strict=True):
            if len(dialogue.turns) > number:
                turn = dialogue.turns[number]
                turn.observation, turn.valid = operate(memory, turn.text)
                dialogue.ending = "turn_limit" if turn.observation else "done"
    return dialogues


# The fast loop


def select(
    cfg: Config, player: Player, memory: Memory, wave: list[Experience], key: str, temperature: float
) -> list[Episode]:
    if cfg.without == "selection":  # the five nearest of any tier, which join the candidates
        for task, hits in zip(wave, memory.nearest([task.query for task in wave], 5, cfg.min_similarity), strict=True):
            task.selected = [record.id for record, _ in hits]
            task.retrieved = list((dict(task.retrieved) | {record.id: cosine for record, cosine in hits}).items())
        return []
    asked = [task for task in wave if task.retrieved]
    dialogues = player.ask([select_prompt(memory, task) for task in asked], f"{key}/select", temperature)
    for task, dialogue in zip(asked, dialogues, strict=True):
        labels = selection_in(dialogue.last_reply)
        wanted = FALLBACK if labels is None else labels
        task.selected = [hit.record.id for label, hit in labelled(memory, task).items() if label in wanted]
        for turn in dialogue.turns:
            turn.valid = labels is not None
    return dialogues


def write(
    cfg: Config, player: Player, memory: Memory, wave: list[Experience], key: str, temperature: float
) -> list[Episode]:
    dialogues = player.ask([write_prompt(memory, task) for task in wave], f"{key}/write", temperature)
    for task, dialogue in zip(wave, dialogues, strict=True):
        records, parsed = records_in(dialogue.last_reply, task)
        task.written = [memory.add(r) for r in records if cfg.keep_trajectories or r.tier != "trajectory"]
        for turn in dialogue.turns:
            turn.valid = parsed
    return dialogues


def fast_loop(
    cfg: Config, player: Player, memory: Memory, log: Log, stream: list[str], name: str, temperature: float
) -> Iterator[list[Episode]]:
    """Go on from where `log` ends, adding to it and to `memory`. Yields each wave's episodes."""
    env = player.pool.env
    while (start := len(log.tasks)) < len(stream):
        tasks = stream[start : start + min(cfg.wave, cfg.maintain_every - start % cfg.maintain_every)]
        goals, key = player.goals(tasks), f"{name}/{start}"
        wave = [Experience(task, env.task_type(task), goal, [], []) for task, goal in zip(tasks, goals, strict=True)]
        found = memory.nearest([task.query for task in wave], cfg.retrieved, cfg.min_similarity, by_tier=True)
        for task, hits in zip(wave, found, strict=True):
            task.retrieved = [(record.id, similarity) for record, similarity in hits]

        log.count("select", select(cfg, player, memory, wave, key, temperature))
        shown = [notes([memory[id] for id in task.selected]) for task in wave]
        episodes = player.play_each(tasks, key, temperature, shown)
        log.count("execute", episodes)
        for task, episode in zip(wave, episodes, strict=True):
            task.steps, task.success = store.steps_of(env, episode), episode.success
            task.fault = episode.ending == "fault"
            for id in task.selected:
                memory[id].n_selected += not task.fault
                memory[id].n_success += task.success
        log.count("write", write(cfg, player, memory, [task for task in wave if not task.fault], key, temperature))
        log.tasks += wave

        if len(log.tasks) % cfg.maintain_every == 0 and memory.records and cfg.without != "maintenance":
            snapshot, prompt = memory.snapshot(), maintain_prompt(cfg, memory, log.tasks[-cfg.maintain_every :])
            (dialogue,) = maintain(cfg, player, [memory], [prompt], f"{key}/maintain", temperature)
            log.count("maintain", [dialogue])
            operations = [(turn.text, turn.observation) for turn in dialogue.turns]
            log.maintenance.append(Maintenance(len(log.tasks), snapshot, operations))
        yield episodes


# The slow loop: which decisions are taken anew, and what the teacher knows of each


def verdict(record: Record) -> str:
    word = "helped" if record.value > USEFUL else "hurt" if record.value < 0 else "showed no effect"
    return f"{word} ({record.value:+.2f})"


def select_hindsight(memory: Memory, task: Experience) -> str:
    lines = [f"{label} {verdict(hit.record)}" for label, hit in labelled(memory, task).items()]
    return section("In hindsight, this is what the notes below did for success. Choose those that helped.", lines)


def execute_hindsight(selected: list[Record], near: list[Record], solved: Experience | None) -> str:
    """The selected records that did any good come first, then the best of those that are near the task."""
    useful = sorted((record for record in near if record.value >= USEFUL), key=lambda record: -record.value)
    records = list({record.id: record for record in [*(r for r in selected if r.value > 0), *useful]}.values())[:20]
    example = solved and f"A task like this one was solved:\n{solved.goal}\n{store.transcript(solved.steps, False)}"
    return joined(notes(records), example or "")


def write_hindsight(written: list[Record]) -> str:
    lines = [f"{record.tier} {verdict(record)} {record}" for record in written]
    return section("In hindsight, this is what came of the notes that you wrote here. Write what helped.", lines)


def maintain_hindsight(cfg: Config, memory: Memory) -> str:
    """Of the listed records only. Told of others, the teacher would teach the student to guess ids."""
    listed = {record.id: record for record in newest(cfg, memory)}
    lines = [
        f"{r.id} {verdict(r)}, confidence {confidence(r.n_selected):.2f}, used {r.n_selected} times"
        for r in sorted(listed.values(), key=lambda record: record.value)
    ]
    found = Memory(memory.embed, listed.values()).nearest([r.key for r in listed.values()], len(listed))
    pairs = {
        (id, other.id): round(similarity, 2)
        for id, hits in zip(listed, found, strict=True)
        for other, similarity in hits
        if other.id > id and other.tier == listed[id].tier
    }
    closest = [f"{a} and {b} ({pairs[a, b]:.2f})" for a, b in sorted(pairs, key=lambda ids: (-pairs[ids], ids))[:10]]
    return joined(section("In hindsight, what records did for success:", lines), section("The most alike:", closest))


class Decision(NamedTuple):
    subject: Any  # the Experience, or the Maintenance
    hindsight: str = ""  # a maintainer's is made with its copy of the memory, when it is drawn


def solved_examples(embed: Embed, tasks: list[Experience]) -> dict[str, Experience]:
    """By task: the shortest win at that very task, or else at the most similar one of its group, if there is one."""
    examples = {task.task: task for task in sorted(tasks, key=lambda task: -len(task.steps)) if task.success}
    wins: dict[str, Memory] = defaultdict(lambda: Memory(embed))  # by group, as is `unsolved`
    unsolved = defaultdict(list)
    for task in {task.task: task for task in tasks}.values():
        if task.task in examples:
            wins[task.group].add(Record("trajectory", task.query, source_task=task.task))
        else:
            unsolved[task.group].append(task)
    for group, failures in unsolved.items():
        for task, hits in zip(failures, wins[group].nearest([task.query for task in failures], 1), strict=True):
            if hits:
                examples[task.task] = examples[hits[0].record.source_task]
    return examples


def decisions(cfg: Config, memory: Memory, log: Log) -> dict[str, list[Decision]]:
    """By role, those that the hindsight has something to say about."""

    def records(ids: list[int]) -> list[Record]:
        return [memory[id] for id in ids]

    tasks = log.played
    informed = [task for task in tasks if any(memory[id].value > USEFUL for id, _ in task.retrieved)]
    near = memory.nearest([task.query for task in tasks], 50, cfg.min_similarity)
    solved = solved_examples(memory.embed, tasks)
    executed = [
        Decision(task, execute_hindsight(records(task.selected), [record for record, _ in hits], solved.get(task.task)))
        for task, hits in zip(tasks, near, strict=True)
    ]
    scores = [(fmean(record.value for record in records(t.written)), t) for t in tasks if t.written]
    good = [task for score, task in sorted(scores, key=lambda pair: -pair[0]) if score > USEFUL]
    best = good[: -(-3 * len(good) // 10)]  # the top 30%, rounded up
    return {
        "select": [Decision(task, select_hindsight(memory, task)) for task in informed if cfg.without != "selection"],
        "execute": [decision for decision in executed if decision.hindsight],
        "write": [Decision(task, write_hindsight(records(task.written))) for task in best if cfg.without != "writing"],
        "maintain": [Decision(maintenance) for maintenance in log.maintenance],
    }


class Sample(NamedTuple):
    episode: Episode  # a decision, taken anew from the student's view
    told: Episode  # the same tokens in the teacher's prompts
    hindsight: str


def sample(
    cfg: Config, player: Player, memory: Memory, log: Log, role: str, drawn: list[Decision], key: str
) -> list[Sample]:
    subjects, hindsights = [decision.subject for decision in drawn], [decision.hindsight for decision in drawn]
    if role == "execute":  # with no memory
        episodes = player.play_each([task.task for task in subjects], key)
    elif role == "maintain":
        copies = [memory.copy(maintenance.snapshot) for maintenance in subjects]
        hindsights = [maintain_hindsight(cfg, copy) for copy in copies]
        recent = [log.tasks[maintenance.after - cfg.maintain_every : maintenance.after] for maintenance in subjects]
        prompts = [maintain_prompt(cfg, copy, tasks) for copy, tasks in zip(copies, recent, strict=True)]
        episodes = maintain(cfg, player, copies, prompts, key, cfg.temperature)
    else:
        prompt = select_prompt if role == "select" else write_prompt
        episodes = player.ask([prompt(memory, task) for task in subjects], key, cfg.temperature)
    tell = player.retell if role == "execute" else player.reask
    return [Sample(e, tell(e, text), text) for e, text in zip(episodes, hindsights, strict=True) if e.ending != "fault"]


def draw(cfg: Config, pool: list[Decision], step: int, seed: str) -> list[Decision]:
    """An update's decisions of one role, each as often as it is to be sampled."""
    drawn = in_epochs(pool, step, cfg.tasks_per_update, f"{cfg.seed}/{seed}")
    return [decision for decision in drawn for _ in range(cfg.group_size)]


def learn(cfg: Config, student: Student, teacher: Policy, samples: dict[str, list[Sample]]) -> Counter[str]:
    """Returns how many of each role's samples were left out, since they or the teacher's prompts do not fit."""

    def fits(told: Episode) -> bool:
        return bool(told.turns) and all(len(turn.prompt) + len(turn.reply) <= cfg.max_context for turn in told.turns)

    episodes, with_hindsight, left_out = [], dict[Turn, Turn](), Counter[str]()
    weights: dict[str, dict[Turn, float]] = {role: defaultdict(float) for role in samples}
    for role, drawn in samples.items():
        kept = [(episode, told) for episode, told, _ in drawn if fits(told)]
        left_out += Counter({role: len(drawn) - len(kept)})
        for episode, told in kept:
            episodes.append(episode)
            with_hindsight |= zip(episode.turns, told.turns, strict=True)
            tokens = sum(len(turn.reply) for turn in episode.turns)
            weights[role] |= dict.fromkeys(episode.turns, 1 / (tokens * len(kept)))

    steps = len(split_minibatches(episodes, cfg.minibatch_turns))  # the steps' losses have the mean L
    for minibatch in student.minibatches(episodes):
        for batch in minibatch:
            taught = teacher.predict_instead(batch, with_hindsight)  # without gradients
            loss = token_divergence(taught, student.predict(batch), forward_kl if cfg.loss == "kl" else capped_jsd)
            by_role = {f"{role}_loss": steps * batch.per_token(weights[role]) @ loss for role in samples}
            student.backward(torch.stack([*by_role.values()]).sum(), **by_role)
        student.step()
    return left_out


# Rounds


@dataclass
class Evolver:
    """The training memory, and the log of the present round. Each round has a file in the checkpoint's folder."""

    memory: Memory
    log: Log = field(default_factory=Log)
    reports: list[dict[str, Any]] = field(default_factory=list)  # one for each round whose fast loop is over

    def save(self, run: Run, number: int) -> None:
        if ranks.RANK == 0:
            stored, archive = list(self.memory.records.values()), list(self.memory.archive.values())
            state = {"format": folder.FORMAT, "stored": stored, "archive": archive, "log": self.log}
            (run.folder / "checkpoint").mkdir(exist_ok=True)
            store.write(run.folder / "memory.jsonl", stored)
            store.write(run.folder / "archive.jsonl", archive)
            folder.write(round_file(run, number), json.dumps(state | {"reports": self.reports}, default=vars))

    def restore(self, run: Run, number: int) -> bool:
        if not ranks.gather(round_file(run, number).exists())[0]:
            return False
        state = json.loads(round_file(run, number).read_bytes())
        stored, archive = ([Record(**record) for record in state[part]] for part in ("stored", "archive"))
        self.memory = Memory(self.memory.embed, stored, archive)
        tasks, maintenance, counts = state["log"].values()
        self.log = Log([Experience(**t) for t in tasks], [Maintenance(**m) for m in maintenance], Counter(counts))
        self.reports = state["reports"]
        return True


def round_file(run: Run, number: int) -> Path:
    return run.folder / "checkpoint" / f"round-{number}.json"


def show_memory(run: Run, memory: Memory) -> None:
    ranked = sorted(memory.records.values(), key=lambda record: -record.value)
    rows = [[round(r.value, 3), r.n_selected, r.n_success, r.tier, str(r)] for r in ranked[:20] + ranked[20:][-10:]]
    caption = f"Of {len(ranked)} records, the 20 of highest value and the 10 of lowest. memory.jsonl has them all."
    run.picture("The memory", caption, table=[["value V", "selected", "won", "tier", "record"], *rows])


def gather_experience(cfg: Config, run: Run, player: Player, state: Evolver, number: int) -> None:
    """One round's fast loop and attribution, or as much of them as has not been saved."""
    if not state.restore(run, number):
        state.log = Log()
    if len(state.reports) >= number:
        return
    memory, log, stream = state.memory, state.log, run.tasks(number, count=cfg.stream_tasks)
    with (
        player.awake(),
        tqdm(None, f"round {number}", len(stream), initial=len(log.tasks), disable=ranks.RANK > 0) as bar,
    ):
        for waves, episodes in enumerate(fast_loop(cfg, player, memory, log, stream, str(number), cfg.temperature), 1):
            bar.set_postfix(success=success_rate(episodes), records=len(memory.records), refresh=False)
            bar.update(len(episodes))
            if cfg.save_every and waves % cfg.save_every == 0:
                state.save(run, number)
    for id, value in attribution(log.played, lambda id: memory[id].tier, cfg.without != "attribution").items():
        memory[id].value = value or memory[id].value

    asked = {role: count for role in ROLES if (count := log.counts[f"{role}_replies"])}
    parsed = {role: 1 - log.counts[f"{role}_unparsed"] / count for role, count in asked.items()}
    success = fmean([task.success for task in log.played] or [0])
    valued = fmean([record.value != 0 for record in memory.records.values()] or [0])
    state.reports.append(
        {"success": success, "records": len(memory.records), "valued": valued, "parse_rates": parsed, **log.counts}
    )
    show_memory(run, memory)
    state.save(run, number)
    rates = ", ".join(f"{role} {parsed[role]:.0%} of {asked[role]}" for role in asked)
    ranks.say(f"Round {number}: success {success:.1%}. {len(memory.records)} records, {valued:.0%} with a value.")
    ranks.say(f"Replies that could be used: {rates}.")
    if overflows := {role: count for role in ROLES if (count := log.counts[f"{role}_overflows"])}:
        ranks.say(f"Warning: prompts outgrew --max_context, and got no reply: {overflows}.")


def train(cfg: Config) -> None:
    with Run(cfg, __file__, extendable=False) as run:
        require(run.splits.get("train") or cfg.without != "slow_loop", f"{cfg.env} has no split named 'train'.")
        state, pools = Evolver(Memory(embed := embedder(cfg.embedder))), dict[str, list[Decision]]()
        round_of = {update + 1: update * cfg.rounds // cfg.updates + 1 for update in range(cfg.updates)}
        if not state.restore(run, round_of.get(run.saved_update(), 1)) and cfg.memory:
            state.memory = Memory(embed, store.read(Path(cfg.memory).expanduser(), list(ALPHA)))
        student, player = run.load()
        teacher = run.reference() if cfg.updates and cfg.teacher == "frozen" else student

        def evaluate(stream: list[str], key: str) -> tuple[list[Episode], Counter[str]]:
            copies = [replace(record) for record in state.memory.records.values()] if cfg.eval_from_memory else []
            settings, log = replace(cfg, wave=cfg.eval_wave or cfg.wave), Log()
            waves = fast_loop(settings, player, Memory(embed, copies), log, stream, key, cfg.eval_temperature)
            return flatten(list(waves)), log.counts

        if cfg.without == "slow_loop":  # the stream still builds memory.jsonl
            run.claim()
            for number in range(1, cfg.rounds + 1):
                gather_experience(cfg, run, player, state, number)
        for update in run.updates(evaluate):  # resumes, evaluates, saves, draws the progress bar
            number = round_of[update]
            its_updates = [other for other in round_of if round_of[other] == number]
            if (step := its_updates.index(update)) == 0 or not pools:
                gather_experience(cfg, run, player, state, number)
                pools = decisions(cfg, state.memory, state.log)
                ranks.say(f"Decisions to learn from: {', '.join(f'{r} {len(pool)}' for r, pool in pools.items())}.")

            drawn = {role: draw(cfg, pool, step, f"{number}/{role}") if pool else [] for role, pool in pools.items()}
            with player.awake():
                samples = {r: sample(cfg, player, state.memory, state.log, r, drawn[r], f"{update}/{r}") for r in ROLES}
            for role in ROLES:
                for episode, told, hindsight in samples[role][:1]:
                    run.show(episode, teacher, told, hindsight, role)
            student.optimizer.param_groups[0]["lr"] = learning_rate(cfg.lr, step, len(its_updates))
            if left_out := learn(cfg, student, teacher, samples):
                ranks.say(f"Warning: samples that outgrow --max_context are left out: {dict(left_out)}.")

            episodes = [taken.episode for taken in samples["execute"]]
            env_steps = len(turns_of(episodes)) + (sum(len(task.steps) for task in state.log.tasks) if step == 0 else 0)
            run.log(episodes, None if step else f"round {number}", left_out=left_out.total(), env_steps=env_steps)
        rollouts = len(state.reports) * cfg.stream_tasks + run.saved_update() * cfg.tasks_per_update * cfg.group_size
        run.finish(rounds=state.reports, rollouts=rollouts)


if __name__ == "__main__":
    main(train, Config, LAPTOP)
