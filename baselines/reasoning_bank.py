"""ReasoningBank (arXiv:2509.25140), as the OPD-Evolver paper compares with it: a memory, and no training.

After a success or a failure, the model writes a few lessons into one flat list. The three that are most similar to
the next task go into its prompt. Nothing is selected, valued or removed. As in opd_evolver.py, each evaluation stream
starts empty, and the model sees the outcome. The prompt and the limit on lessons are our own.

    python -m baselines.reasoning_bank
    torchrun --nproc_per_node 8 -m baselines.reasoning_bank --student Qwen3-4B-Instruct-2507
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from common.episodes import Episode
from common.privileged import memory as store
from common.privileged.embedding import Embed, embedder
from common.privileged.memory import Memory, Record, Trace
from common.rollouts import Player
from common.run import Result, Run, Stream, main
from common.settings import OtherModels, Settings, require


@dataclass
class Config(Settings):
    """Evaluate a frozen model that keeps a list of lessons along a stream of tasks."""

    student: str = "tiny-evolver"  # a hub id, a folder, a run folder, or a short name such as Qwen3-4B-Instruct-2507
    updates: int = 0  # it trains nothing
    max_turns: int | None = 40  # null is the environment's own limit
    max_new_tokens: int = 1024  # in one reply, as in opd_evolver.py (the OPD-Evolver paper states none)
    history: int | Literal["all"] = 4  # earlier turns that a prompt keeps
    max_context: int = 16384  # an episode ends when its next prompt and a full reply would not fit
    eval_samples: int = 3  # streams through each held-out split, each in its own order
    eval_temperature: float = 0.0  # 0 is greedy

    wave: int = 1  # tasks that are rolled out side by side, with the same memory; the first batch has none yet
    embedder: str = "Qwen/Qwen3-Embedding-0.6B"  # a hub id, a folder, or `words`, which only compares words
    retrieved: int = 3  # lessons in a prompt
    min_similarity: float = -1.0  # the least cosine of such a lesson

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "wave", "retrieved")
        require(-1 <= self.min_similarity <= 1, f"--min_similarity must be from -1 to 1, not {self.min_similarity}.")
        require(not self.updates, "ReasoningBank trains nothing. Leave out --updates.")

    def without_effect(self) -> dict[str, str]:
        unused = ["max_env_steps", "tasks_per_update", "group_size", "temperature", "minibatch_turns", "lora_rank"]
        unused += ["lr", "lr_schedule", "warmup_updates", "weight_decay", "max_grad_norm", "eval_every", "save_every"]
        unused += ["keep_models", "best_split", "packing", "micro_batch_tokens", "gradient_checkpointing"]
        return super().without_effect() | dict.fromkeys(unused, "this baseline trains nothing")

    def other_models(self) -> OtherModels:
        return [(self.embedder, "embedder")]


LAPTOP = {
    "env": "chores",
    "env_args": {"mistakes": 6},
    "max_turns": None,
    "max_new_tokens": 48,
    "history": "all",
    "max_context": 2048,
    "parallel_episodes": 256,
    "eval_temperature": 0.7,
    "embedder": "words",
    "min_similarity": 0.1,
}

NOTES = "Notes from earlier tasks, which may be wrong:"
WRITE = (
    "Draw at most three short lessons that would carry over to other tasks: what worked, or what to avoid. A key says "
    "when its lesson applies, and the body what to do. Reply with JSON alone, in this form: "
    '{"lessons": [{"key": "...", "body": "..."}]}'
)
_LESSONS_PER_TASK = 3  # as WRITE says


def notes(lessons: list[Record]) -> str:
    """They are prepended to a task's prompt."""
    if not lessons:
        return ""
    lines = [f"- {lesson}" for lesson in lessons]
    return "\n".join([NOTES, *lines])


def write_prompt(goal: str, steps: Trace, success: bool) -> str:
    outcome = "succeeded" if success else "failed"
    return f"The task:\n{goal}\n\nThis attempt {outcome}:\n{store.transcript(steps)}\n\n{WRITE}"


def play(cfg: Config, player: Player, embed: Embed, stream: list[str], name: str) -> tuple[list[Episode], Counter[str]]:
    """Roll out a stream of tasks, from an empty memory. Returns the episodes, and counts of the writer's replies."""
    env = player.pool.env
    memory = Memory(embed)
    all_episodes: list[Episode] = []
    counts: Counter[str] = Counter()
    for start in range(0, len(stream), cfg.wave):
        tasks = stream[start : start + cfg.wave]
        key = f"{name}/{start}"  # seeds this batch's samples
        goals = player.goals(tasks)

        # Roll out each task with the nearest lessons.
        queries = [f"{goal}\n{env.task_type(task)}" for task, goal in zip(tasks, goals, strict=True)]
        hints = []
        for hits in memory.nearest(queries, cfg.retrieved, cfg.min_similarity):
            hints.append(notes([hit.record for hit in hits]))
        episodes = player.play_each(tasks, key, cfg.eval_temperature, hints)
        all_episodes += episodes

        # Write lessons from every episode that had no environment error.
        sources = []
        prompts = []
        for goal, episode in zip(goals, episodes, strict=True):
            if episode.ending != "fault":
                sources.append(episode.task)
                prompts.append(write_prompt(goal, store.steps_of(env, episode), episode.success))
        dialogues = player.ask(prompts, f"{key}/write", cfg.eval_temperature)
        for task, dialogue in zip(sources, dialogues, strict=True):
            given = store.object_in(dialogue.last_reply)
            counts["write_replies"] += 1
            counts["write_unparsed"] += 0 if "lessons" in given else 1
            for lesson in store.notes_in(given.get("lessons"), "lesson", task, _LESSONS_PER_TASK):
                memory.add(lesson)
    return all_episodes, counts


def evaluation_agent(cfg: Config, player: Player, run_folder: Path | None) -> Stream:
    """tools.evaluate calls this too. Every stream starts empty, so the run's folder has nothing to add."""
    return partial(play, cfg, player, embedder(cfg.embedder))


def train(cfg: Config) -> Result:
    with Run(cfg, __file__) as run:
        player = run.load_frozen()
        held_out = [split for split in run.splits if split != "train"]
        return run.evaluate_only(held_out, evaluation_agent(cfg, player, run.folder))


if __name__ == "__main__":
    main(train, Config, LAPTOP)
