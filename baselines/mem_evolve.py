"""One fixed design from MemEvolve (arXiv:2512.18746), simplified. MemEvolve's search over designs is not here.

It is the long-term half of `lightweight_memory`, which we infer to be the OPD-Evolver paper's MemEvolve row. There is
no training. After a win, the model adds to a list of strategic notes and a list of operational ones. A list that
reaches 50 is cut to the 30 with the best success rate. Before a task, the model picks up to five notes and condenses
them into advice. The prompts are our own, and so is this: if it gives no advice, its notes are shown as they are.

    python -m baselines.mem_evolve
    torchrun --nproc_per_node 8 -m baselines.mem_evolve --student Qwen3-4B-Instruct-2507
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Literal

from common.episodes import Episode
from common.privileged import memory as store
from common.privileged.embedding import embedder
from common.privileged.memory import Memory, Record, Step
from common.rollouts import Player
from common.run import Run, main
from common.settings import Settings, require


@dataclass
class Config(Settings):
    """Evaluate a frozen model with one fixed memory design of MemEvolve's along a stream of tasks."""

    student: str = "tiny-evolver"  # a hub id, a folder, a run folder, or a short name such as Qwen3-4B-Instruct-2507
    updates: int = 0  # it trains nothing
    max_turns: int | None = 40  # null is the environment's own limit
    max_new_tokens: int = 1024  # in one reply
    history: int | Literal["all"] = 4  # earlier turns that a prompt keeps
    max_context: int = 32768  # room for a hundred notes; no prompt and full reply is longer
    eval_samples: int = 3  # streams through each held-out split, each in its own order
    eval_temperature: float = 0.0  # 0 is greedy

    wave: int = 30  # tasks that run side by side, with the same memory
    prune_at: int = 50  # notes in one list
    prune_to: int = 30  # notes that are then kept
    offered: int | None = None  # for a weak model: only this many notes to pick from, which share words with the task

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "wave", "prune_to", "offered")
        require(self.prune_at > self.prune_to, "--prune_at must be larger than --prune_to.")
        require(not self.updates, "This design trains nothing. Leave out --updates.")


LAPTOP = {
    "env": "chores",
    "env_args": {"mistakes": 6},
    "max_turns": None,
    "max_new_tokens": 48,
    "history": "all",
    "max_context": 2048,
    "parallel_episodes": 256,
    "eval_temperature": 0.7,
    "wave": 12,
    "offered": 9,
}

LISTS = ("strategic", "operational")
NOTES = "Notes from earlier tasks, which may be wrong:"
PICK = (
    "Pick up to five notes that bear on this task, and condense them into a few sentences of advice. Reply with JSON "
    'alone, such as {"use": ["note1", "note4"], "advice": "..."}'
)
WRITE = (
    "What should be kept from this success? Strategic notes are about planning, and operational ones about single "
    "commands. Write at most three of each. A key says when its note applies, and the body what to do. Reply with "
    'JSON alone, in this form: {"strategic": [{"key": "...", "body": "..."}], "operational": []}'
)


def pick_prompt(goal: str, offered: list[Record]) -> str:
    lines = "\n".join(f"note{number} {note}" for number, note in enumerate(offered, 1))
    return f"The task:\n{goal}\n\n{lines}\n\n{PICK}"


def write_prompt(goal: str, steps: list[Step]) -> str:
    return f"The task:\n{goal}\n\nThis attempt succeeded:\n{store.transcript(steps)}\n\n{WRITE}"


def advice_in(reply: str, offered: list[Record]) -> tuple[list[Record], str] | None:
    """The notes that a reply picks, and what then heads the task's prompt."""
    given = store.object_in(reply)
    if (labels := store.labels_in(given.get("use"))) is None:
        return None
    picked = [note for number, note in enumerate(offered, 1) if f"note{number}" in labels][:5]
    lines = [advice] if (advice := store.one_line(given.get("advice"), 2000)) else [str(note) for note in picked]
    return picked, "\n- ".join([NOTES, *lines]) if lines else ""


def prune(cfg: Config, memory: Memory) -> None:
    """A note that was never used has a rate of one half. Of equals, the newer stays."""
    for tier in LISTS:
        if len(listed := [note for note in memory.records.values() if note.tier == tier]) >= cfg.prune_at:
            listed.sort(key=lambda note: (note.n_success / note.n_selected if note.n_selected else 0.5, note.id))
            for note in listed[: -cfg.prune_to]:
                memory.remove(note.id)


def play(cfg: Config, player: Player, stream: list[str], name: str) -> tuple[list[Episode], Counter[str]]:
    memory, played, counts, heat = Memory(embedder("words")), list[Episode](), Counter[str](), cfg.eval_temperature
    for start in range(0, len(stream), cfg.wave):
        tasks, key = stream[start : start + cfg.wave], f"{name}/{start}"
        goals = player.goals(tasks)
        offers = [list(memory.records.values())] * len(tasks)
        if cfg.offered:
            offers = [[note for note, _ in hits] for hits in memory.nearest(goals, cfg.offered, floor=1e-6)]
        asked = [i for i, offered in enumerate(offers) if offered]
        dialogues = player.ask([pick_prompt(goals[i], offers[i]) for i in asked], f"{key}/select", heat)
        picks = {i: advice_in(dialogue.last_reply, offers[i]) for i, dialogue in zip(asked, dialogues, strict=True)}
        counts.update(select_replies=len(picks), select_unparsed=sum(pick is None for pick in picks.values()))
        chosen = [picks.get(i) or ([], "") for i in range(len(tasks))]

        played += (episodes := player.play_each(tasks, key, heat, [advice for _, advice in chosen]))
        for (picked, _), episode in zip(chosen, episodes, strict=True):
            for note in picked:
                note.n_selected += episode.ending != "fault"
                note.n_success += episode.success

        wins = [(goal, episode) for goal, episode in zip(goals, episodes, strict=True) if episode.success]
        prompts = [write_prompt(goal, store.steps_of(player.pool.env, episode)) for goal, episode in wins]
        for (_, episode), dialogue in zip(wins, player.ask(prompts, f"{key}/write", heat), strict=True):
            given = store.object_in(dialogue.last_reply)
            counts.update(write_replies=1, write_unparsed=int(not given.keys() & {*LISTS}))
            for note in (note for tier in LISTS for note in store.notes_in(given.get(tier), tier, episode.task, 3)):
                memory.add(note)
            prune(cfg, memory)
    return played, counts


def train(cfg: Config) -> None:
    with Run(cfg, __file__) as run:
        _, player = run.load()
        list(run.updates(partial(play, cfg, player)))  # there is none, so this only evaluates
        run.finish()


if __name__ == "__main__":
    main(train, Config, LAPTOP)
