"""What surrounds a method's loop: start-up checks, the order of tasks, and when to evaluate and save."""

import math
import random
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import get_scheduler

from common import costs, model_names, models, ranks, teachers
from common._interrupts import Interrupted, RunError, check
from common.episodes import Episode
from common.policy import Policy, Student
from common.rollouts import Player
from common.run import _evaluation, _machine, checkpoint, export, files, folder, places, records, saved, stopping
from common.run._defaults import began_from
from common.run._evaluation import BySplit, Measures, Stream
from common.run._logs import Logs
from common.run.adapters import resolve
from common.sampling import TransformersSampler
from common.settings import Settings, require
from common.vllm_sampler import VllmSampler
from envs import is_table, tasks_of
from envs.pool import EnvError, Pool
from envs.tools import as_schemas

Result = dict[str, Any]  # what result.json holds, and the run's `folder`
_Config = TypeVar("_Config", bound=Settings)
_State = TypeVar("_State")
_Item = TypeVar("_Item")
_NO_FINGERPRINT = "e3b0c44298fc"  # the hash of nothing, which the first release stored for weights in .bin files
_SHOW_EVERY = 5  # updates between episodes with the teacher-student log-ratio


class Run(Generic[_Config]):
    """One training, in one folder. Entering it checks the input; no model is loaded before `load`.

    A method passes `extendable=False` if a schedule depends on `--updates`, which then cannot grow later. `free`
    names those of its settings that may change when the run is resumed. Without `needs_reward`, it also takes tasks
    that the environment cannot judge. In a notebook, leave out `script`: the calling cell is stored instead.
    """

    def __init__(
        self,
        cfg: _Config,
        script: str | None = None,
        extendable: bool = True,
        free: Iterable[str] = (),
        needs_reward: bool = True,
    ) -> None:
        self.cfg = _machine.settled(cfg)  # a copy, with each name and `auto` replaced by what it means here
        self._began_from = began_from(str(cfg.student))
        self._script = Path(script or sys._getframe(1).f_code.co_filename)
        self._name = self._script.name if self._script.is_file() else "notebook"
        self._extendable = extendable and cfg.lr_schedule in (None, "constant")
        self._free = free
        self._needs_reward = needs_reward
        self._states: list[Any] = []
        self._weights: dict[str, dict[str, Tensor]] = {}
        self._other_pools: dict[str, Pool] = {}  # of --eval_env, by split
        self._earlier_errors = 0  # environment errors before the present update
        self._measures: Measures = {}
        self._teachers: dict[str, str] = {}  # their weights by role, for result.json
        self._last = cfg.updates  # the last update, which comes earlier if --max_env_steps is reached
        self._unsaved: tuple[str, int] | None = None  # at the last update's end: state.json, and the weights' version

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            cleanup.enter_context(stopping.on_signals(lambda: self._unsaved is not None))
            ranks.start()
            self._end_watch = stopping.end_with_other_ranks()
            self._pool = self._open(self.cfg.env, self.cfg.env_args, cleanup)
            self.env = self._pool.env
            self.splits = tasks_of(self.env)
            for name in self.cfg.eval_envs:
                self._add_split(name, self._open(name, dict(self.env.shared_args) if is_table(name) else {}, cleanup))
            self._check_tasks()
            self._check_keep_models()
            self.folder = folder.choose(self.cfg, self._name)
            self._check_student()
            folder.check(self.folder, self._recorded, self._extendable, self._free)
            cleanup.enter_context(folder.lock(self.folder))
            self._check_origin()
            self._chosen = cleanup.enter_context(_machine.checked(self.cfg, self.folder, self.saved_update()))
            self._logs = cleanup.enter_context(closing(Logs(self.cfg, self.folder)))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._cleanup:
            if error:
                self._end_early(error)
        if error is None:  # these wait for the other ranks, and after an error those may never come
            self._end_watch()
            if hasattr(self, "_player"):
                self._player.sampler.close()
            ranks.stop()

    # Models

    def load(self) -> tuple[Student, Player]:
        """Put the sampler and the student on the device. Load a teacher after this, since vLLM must come first."""
        player = self.load_frozen()
        self._student = Student(player.cfg)
        self._student.retell = player.retell
        self._student.tokenizer = self.chat.tokenizer  # it is saved with the model, and has any --chat_template
        player.weights = self._student.weights
        return self._student, player

    def load_frozen(self) -> Player:
        """Only the sampler, with the weights that the student starts from."""
        if ranks.DEVICE.type == "cuda":
            torch.cuda.set_device(ranks.DEVICE)
        sampler = VllmSampler if self.cfg.engine == "vllm" else TransformersSampler
        cfg = replace(self.cfg, student=self.start, **self._chosen)  # not recorded: a resume chooses again
        self._player = saved.frozen(cfg, self._pool, self.chat, sampler)
        return self._player

    def load_teacher(self, name: str, **options: Any) -> Policy:
        """A frozen model, by any name that --student takes. The run does not resume if its weights have changed."""

        def pin(role: str, model: str) -> str:
            self._teachers[role] = self.unchanged(role, resolve(model))
            return self._teachers[role]

        return teachers.load(self._player, pin, name, **options)

    def reference(self) -> Policy:
        """A frozen copy of the student as it was before the first update."""
        _ = self.start_digest  # checks the weights: another run's model changes if that run goes on
        return Policy(self.start, self._player.cfg, self._player.retell)

    def auxiliary(self, name: str, **changes: Any) -> Player:
        """A rollout worker for an auxiliary model. It uses transformers: a process has room for one vLLM engine."""
        template = self.cfg.chat_template if name == self.start else None
        return saved.frozen(replace(self.cfg, student=name, chat_template=template, **changes), self._pool)

    @cached_property
    def start_digest(self) -> str:
        """Names the weights in `start`, the student before the first update. They must be what they were then."""
        self.unchanged("student", self.start)
        return self._origin["weights"]["student"]

    def unchanged(self, role: str, model: str) -> str:
        """Where a model such as the teacher is now. A run does not resume if its weights have changed."""
        model = places.relocated(model, self.folder)
        is_lost = Path(model).is_absolute() and not Path(model).is_dir()
        require(not is_lost, f"The {role} of {self.folder} was in {model}, which is gone. Put it beside the run.")
        present = ranks.broadcast(model_names.identity(model) if ranks.RANK == 0 else "")
        require(
            not self._has_results or self._origin["weights"].get(role, present) == present,
            f"The {role} {model} has changed since {self.folder} began. Restore it, or give another --out.",
        )
        self._origin["weights"][role] = present
        return model

    # The loop

    def remember(self, state: _State) -> _State:
        """Save this object's attributes, as JSON, with every checkpoint. If the run is resumed, restore them now."""
        checkpoint.describe(0, [*self._states, state])  # refuses what could not be saved
        stored = checkpoint.read_state(self.folder / "checkpoint")
        if stored["update"]:
            name = type(state).__name__
            require(name in stored["states"], f"{self.folder} holds a run of another script. Give another --out.")
            vars(state).update(stored["states"][name])
        self._states.append(state)
        return state

    def remember_weights(self, name: str, weights: dict[str, Tensor]) -> None:
        """Save these tensors, whole or sharded, with every checkpoint. `updates` restores them in place."""
        self._weights[name] = weights

    def saved_update(self) -> int:
        """The update of the last checkpoint, or 0."""
        return checkpoint.read_state(self.folder / "checkpoint")["update"]

    def create(self) -> None:
        """Make the folder a run's now, for a method that writes files of its own before `updates`."""
        if not ranks.broadcast(files.is_run(self.folder)):
            self._begin(0)

    def updates(
        self,
        stream: Stream | None = None,
        *,
        measures: Measures | None = None,
        lr: Callable[[int], float] | None = None,
    ) -> Iterator[int]:
        """The updates still to do, counted from 1. Between them it evaluates and saves.

        `stream` evaluates an agent with a memory. `measures` adds metrics, each a function of the held-out episodes.
        `lr` gives each update's learning rate, unless --lr_schedule does. --warmup_updates applies to either.
        """
        cfg = self.cfg
        self._measures = measures or {}
        done = checkpoint.load(self.folder / "checkpoint", self._student, self._weights)
        rate_of = _schedule(cfg, self._student.optimizer, lr)
        self._begin(done)
        ranks.say(f"Resuming {self.folder} after update {done}." if done else f"Starting {self.folder}.")
        self._logs.open(done)
        self._update = done
        self._check_budget()
        self._evaluate_if_due(stream)
        quiet = ranks.RANK > 0 or done == self._last
        with tqdm(total=cfg.updates, initial=done, unit="update", disable=quiet) as self._bar:
            while self._update < self._last:
                self._update += 1
                costs.reset()
                self._student.optimizer.param_groups[0]["lr"] = rate_of(self._update)
                yield self._update
                self._bar.update()
                self._unsaved = checkpoint.describe(self._update, self._states), self._student.version
                if self._is_due(cfg.save_every):
                    self._save()
                check()
                self._evaluate_if_due(stream)
                if self._update < self._last:  # `finish` draws the last
                    self._logs.draw(if_stale=not self._is_due(cfg.save_every))

    def tasks(self, update: int, among: list[str] | None = None, count: int | None = None) -> list[str]:
        """An update's tasks, from the training split or `among`. Each comes up once before any comes up again."""
        tasks = sorted(among) if among else self._training_tasks
        return in_epochs(tasks, update - 1, count or self.cfg.tasks_per_update, str(self.cfg.seed))

    @cached_property
    def _training_tasks(self) -> list[str]:
        return sorted(self.splits["train"])

    @property
    def held_out(self) -> list[str]:
        """The names of the splits that are evaluated."""
        return [name for name, tasks in self.splits.items() if tasks and name != "train"]

    def sample_tasks(self, split: str, count: int) -> list[str]:
        """The same tasks whatever the seed, so that runs can be compared."""
        return _evaluation.shuffled(self.splits[split], "evaluation")[:count]

    def log(self, episodes: list[Episode], event: str | None = None, **own: float | None) -> None:
        """This update's line of metrics. An `event` is marked in the curves."""
        line = {
            "update": self._update,
            "env_faults": self._player.env_errors - self._earlier_errors,
            "event": event,
            "lr": self._student.optimizer.param_groups[0]["lr"],
            **self._student.take_metrics(),
            **costs.metrics(),
        }
        if self.env.without_reward:
            line |= {"success": None, "reward": None}
        self._bar.set_postfix(self._logs.add_update(episodes, line, own), refresh=False)
        self._check_budget()
        if self.cfg.max_env_steps and self._logs.env_steps:  # so that the time left is a fair guess
            self._bar.total = min(self._last, math.ceil(self._update * self.cfg.max_env_steps / self._logs.env_steps))

    def show(
        self, episode: Episode, teacher: Policy, hinted: Episode | None = None, hint: str = "", label: str = ""
    ) -> None:
        """For report.html: log pi_teacher - log pi on each token of one episode. Only some updates are shown.

        The teacher reads it with `hint`, or as `hinted` if that is given. All ranks call it, before they train.
        """
        if not episode.turns or (self._update > 1 and self._update % _SHOW_EVERY):
            return
        seen = hinted.turns if hinted else list(teacher.view([episode], [hint] if hint else None).values())
        if any(len(turn.prompt) + len(turn.reply) > self.cfg.max_context for turn in seen):
            return
        of_teacher = teacher.score([replace(episode, turns=seen)])
        of_student = self._student.score([episode])
        log_ratios = [of_teacher[theirs] - of_student[own] for theirs, own in zip(seen, episode.turns, strict=True)]
        self._logs.add_log_ratios(self._update, episode, self.chat, log_ratios, privileged=hint, label=label)

    def picture(self, title: str, caption: str, **content: Any) -> None:
        """The method's own part of report.html, in place of any with this title.

        Give `curves` (names of metrics), `text`, or a `table` (rows, of which the first is the header).
        """
        self._logs.add_section({"title": title, "caption": caption, **content})

    def evaluate_only(self, splits: list[str], stream: Stream | None = None) -> Result:
        """In place of `updates` and `finish`: one evaluation, with pass@k and every episode."""
        self._begin(0)
        self._logs.open(0)
        if 0 not in self._logs.evaluations:
            folder.write(self.folder / "episodes.jsonl", "")  # a stopped evaluation may have left some
            self._logs.add_evaluation(0, self._evaluate(splits, stream, logs_episodes=True))
        return self.finish(pass_at_k=_evaluation.print_passes(self._logs.evaluations[0]))

    def finish(self, **own: Any) -> Result:
        """Save the model, then write result.json, whose presence marks a finished run."""
        cfg = self._player.cfg
        evaluations = self._logs.evaluations
        if cfg.updates:
            with export.in_place(self.folder, "model") as draft:
                export.save_model(self._student, cfg, draft)
        if cfg.updates and cfg.lora_rank:
            base = str((self.folder / "start").resolve()) if (self.folder / "start").is_dir() else self.start
            with export.in_place(self.folder, "adapter") as draft:
                export.save_adapter(self._student, base, draft)
        if cfg.updates and cfg.best_split:
            own["best_model"] = f"models/update-{export.best(cfg, evaluations, self._last)}"
            best = self.folder / own["best_model"]
            ranks.say(f"The best on {cfg.best_split} is {best}. That choice flatters it, so report on other tasks.")
        details = {"before": evaluations.get(0, {}), "final": evaluations.get(self._last, {})}
        rates = _evaluation.success_rates(details)
        result = {"format": files.FORMAT, **rates, "updates": self._last, **self._teachers, **own, "details": details}
        result = folder.plain(result)
        folder.write_json(self.folder / "result.json", result)
        self._logs.draw()
        _evaluation.print_progress(details["before"], details["final"], self._measures)
        curve = f", the curve in {self.folder / 'curve.png'}," if evaluations else ""
        ranks.say(f"The result is in {self.folder / 'result.json'}{curve} and more in {self.folder / 'report.html'}.")
        ranks.barrier()
        return result | {"folder": self.folder}

    # Starting

    def _open(self, env: str, env_args: dict[str, Any], cleanup: ExitStack) -> Pool:
        pool = Pool(env, env_args, self.cfg.env_workers or _machine.worker_count(), timeout=self.cfg.env_timeout)
        return cleanup.enter_context(closing(pool))

    def _pool_of(self, split: str) -> Pool:
        return self._other_pools.get(split, self._pool)

    def _add_split(self, name: str, pool: Pool) -> None:
        """One of --eval_env becomes a split of all its held-out tasks, and none of those is trained on."""
        stem = Path(name).name.partition(".")[0]
        split = Path(name).name if stem in self.splits else stem  # as for test.jsonl
        require(split not in self.splits, f"--eval_env: there is a split {split} already. Rename {name}.")
        self._other_pools[split] = pool
        self.splits[split] = [task for tasks in pool.env.evaluation_splits().values() for task in tasks]
        require(self.splits[split], f"--eval_env: {name} has no held-out tasks.")
        keys = {pool.env.content_key(task) for task in self.splits[split]} - {None}
        overlap = {task for task in self.splits.get("train", []) if self.env.content_key(task) in keys}
        if overlap:
            ranks.say(f"{len(overlap)} training tasks are also in {split}, and are not trained on.")
            self.splits["train"] = [task for task in self.splits["train"] if task not in overlap]

    def _check_tasks(self) -> None:
        """All ranks must have the same splits. They take them in rank 0's order."""
        has_tasks = self.splits.get("train") or not self.cfg.updates
        require(has_tasks, f"{self.cfg.env} has no tasks in a split named 'train'.")
        if self.env.notes_for_user():
            ranks.say(self.env.notes_for_user())
        if self.env.without_reward:
            require(not self._needs_reward, f"{self.env.without_reward}\n{self._name} needs a reward.")
        if ranks.SIZE == 1:
            return
        fix = "Do not rely on the order of a set or on an unseeded draw, and give all nodes the same data."
        digests = ranks.gather(records.digest_of_tasks(self.splits))
        require(len(set(digests)) == 1, f"The ranks have different splits of {self.cfg.env} or --eval_env. {fix}")
        for task in sorted(self.splits.get("train", []))[:2]:  # the same id may stand for different tasks
            opening = None
            with suppress(EnvError):  # it is counted when the task is rolled out
                opening = self._pool.call(0, "reset", task).result()
            require(len(set(ranks.gather(opening)) - {None}) <= 1, f"The task {task!r} differs between ranks. {fix}")
        self.splits = {name: self.splits[name] for name in ranks.broadcast(list(self.splits))}

    def _check_keep_models(self) -> None:
        cfg = self.cfg
        require(cfg.keep_models == "best" or not cfg.best_split, "--best_split is for --keep_models best.")
        if cfg.keep_models == "best":
            require(cfg.eval_tasks, "--keep_models best needs evaluations. Raise --eval_tasks.")
            fix = f"Give --best_split one of: {', '.join(self.held_out) or 'none'}. Report another split than that one."
            require(cfg.best_split in self.held_out, f"--keep_models best needs a held-out split to choose on. {fix}")
            env = self._pool_of(str(cfg.best_split)).env
            require(not env.without_reward, f"{env.without_reward}\n--keep_models best needs a reward. Try `all`.")

    def _check_student(self) -> None:
        # A shipped model may change with the package, so a run records its name and keeps a copy to resume from.
        shipped = model_names.shipped_name(self.cfg.student)
        self._recorded = replace(self.cfg, student=shipped or self.cfg.student)
        self.start = str(self.folder / "start") if shipped and (self.folder / "start").is_dir() else self.cfg.student
        self.chat = models.load_chat(self.start, self.cfg)
        for split, tasks in self.splits.items():
            if tasks:  # refuses a template whose calls cannot be read
                self.chat.with_tools(as_schemas(self._pool_of(split).env.task_tools(tasks[0])))
        limit = models.context_limit(self.start) or math.inf
        require(
            self.cfg.max_context <= limit,
            f"The context is {self.cfg.max_context} tokens. Set --max_context to the student's {limit} or less.",
        )

    def _check_origin(self) -> None:
        """Once a run has a checkpoint or a score, it resumes only with the tasks and weights in its origin.json."""
        evaluations = files.read_lines(self.folder / "evaluations.jsonl")
        self._has_results = self.saved_update() > 0 or any(line["splits"] for line in evaluations)
        self._origin: files.Record = {"format": files.FORMAT, "script": self._name, "began_from": self._began_from}
        self._origin |= {"weights": {}} | files.read_origin(self.folder)
        states = checkpoint.read_state(self.folder / "checkpoint")["states"]  # earlier releases had two digests there
        if "_Tasks" in states:
            self._origin.setdefault("tasks", states["_Tasks"]["digest"])
        if "_Reference" in states and states["_Reference"]["digest"] != _NO_FINGERPRINT:
            self._origin["weights"].setdefault("student", states["_Reference"]["digest"])

        digest = records.digest_of_tasks(self.splits)
        if self._has_results and self._origin.get("tasks", digest) != digest:
            require(
                self._origin.get("env_revision", 0) < self.env.revision,
                f"The tasks of {self.cfg.env} or --eval_env have changed since {self.folder} began. "
                "Restore them, or give another --out.",
            )
            ranks.say(f"The tasks of {self.cfg.env} were revised since this run began. It goes on with the new ones.")
        self._origin |= {"tasks": digest, "env_revision": self.env.revision}
        # A checkpoint takes the place of the first weights, but with LoRA it holds only the adapter.
        if self.cfg.lora_rank or (self.cfg.eval_tasks and not self.saved_update()):
            _ = self.start_digest

    def _begin(self, done: int) -> None:
        folder.begin(self.folder, self._recorded, self._script, done)
        folder.write_json(self.folder / "origin.json", self._origin)
        if ranks.RANK == 0 and model_names.shipped_name(self.start) and not (self.folder / "start").is_dir():
            shutil.copytree(self.start, self.folder / ".start", dirs_exist_ok=True).rename(self.folder / "start")

    # Between updates

    def _check_budget(self) -> None:
        if self._logs.env_steps >= (self.cfg.max_env_steps or math.inf):
            self._last = self._update

    def _is_due(self, every: int) -> bool:
        return self._update in (0, self._last) or (every > 0 and self._update % every == 0)

    def _evaluate_if_due(self, stream: Stream | None) -> None:
        cfg = self._player.cfg
        evaluations = self._logs.evaluations
        if self._update not in evaluations and self._is_due(cfg.eval_every):
            self._logs.add_evaluation(self._update, self._evaluate(self.held_out, stream))
        self._earlier_errors = self._player.env_errors  # an evaluation counts its own
        if cfg.keep_models != "last":
            export.keep_models(self._student, cfg, self.folder, evaluations, self._update, self.saved_update())

    def _evaluate(self, splits: list[str], stream: Stream | None, logs_episodes: bool = False) -> BySplit:
        by_split = {}
        for split in splits:
            count = len(self.splits[split]) if split in self._other_pools else self.cfg.eval_tasks
            tasks = self.sample_tasks(split, count)
            if tasks:
                with self._player.in_environment(self._pool_of(split)):
                    by_split[split], by_label = _evaluation.evaluate(self._player, tasks, stream, self._measures)
                if logs_episodes:
                    self._logs.add_transcripts(split, by_label)
        return by_split

    def _save(self) -> None:
        assert self._unsaved
        with stopping.no_deadline():
            folder.write_json(self.folder / "origin.json", self._origin)  # a model may have been loaded in the loop
            checkpoint.save(self.folder / "checkpoint", self._unsaved[0], self._student, self._weights)
        self._unsaved = None

    def _end_early(self, error: BaseException) -> None:
        """If all ranks stop together, as after a signal, save the last finished update, unless a step has followed."""
        together = isinstance(error, Interrupted | RunError) and error.together
        if together and self._unsaved and self._unsaved[1] == self._student.version:
            try:
                self._save()
            except OSError as failure:
                error = failure
        stopping.explain(error, self.folder)


def _schedule(
    cfg: Settings, optimizer: torch.optim.Optimizer, own: Callable[[int], float] | None
) -> Callable[[int], float]:
    """The learning rate of each update. The last update of a warm-up has the full rate, and none has a rate of 0."""
    name = cfg.lr_schedule if cfg.lr_schedule in ("linear", "cosine") else "constant_with_warmup"
    factor = get_scheduler(name, optimizer, max(cfg.warmup_updates, 1), cfg.updates + 1).lr_lambdas[0]
    if own and not cfg.lr_schedule:
        return lambda update: own(update) * factor(update)
    return lambda update: cfg.lr * factor(update)


def in_epochs(items: list[_Item], step: int, count: int, seed: str) -> list[_Item]:
    """The `count` items of a step, which counts from 0. Each comes up once before any comes up again."""
    chosen = []
    for position in range(step * count, (step + 1) * count):
        epoch, index = divmod(position, len(items))
        chosen.append(items[_shuffled_indices(len(items), f"{seed}/{epoch}")[index]])
    return chosen


@lru_cache(8)
def _shuffled_indices(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)
