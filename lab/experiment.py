"""An experiment's YAML file, and the runs that it asks for. docs/lab.md explains each key."""

from itertools import chain, product
from pathlib import Path
from string import Template
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from common.run.files import load_yaml
from common.settings import require
from envs import UsageError


class _Section(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A part of the file, in which a misspelt key is an error."""


class Arm(_Section):
    run: str  # follows `python -m`. $n is the repeat, and $NAME the folder of an earlier arm in the same repeat
    repeats: PositiveInt = 1
    once: bool = False  # its one run serves every repeat of later arms
    label: str | None = None  # its name in the table; an arm without one only serves others
    plot: bool = False
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}  # an arm for each combination of these flags
    settings: dict[str, str] = {}  # it runs only in these settings, with further flags in each (default: in all)
    trials: list[str] = []  # flags to try in tuning, of which the best is kept
    family: str | None = None  # the arms of one family keep the same trial, their best together


class Setting(_Section):
    label: str
    flags: str
    tuning: str | None = None  # in place of the experiment's tuning flags


class Tuning(_Section):
    flags: str = ""  # these choose the tasks to tune on
    seeds: list[int] = Field(default=[0], min_length=1)  # the values of $n


class Claim(_Section):
    text: str
    arm: str
    above: str
    by: float | None = None  # the target in points; without one the difference is only reported
    at_most: float | None = None  # instead of `by`, for a claim that there is no gain
    measure: str = "final"  # or one of `columns`; with a budget, also average or steps_saved
    against: str | None = None  # the measure of the arm `above`, if that is another


class Condition(_Section):
    text: str
    figure: str  # ARM.KEY, as in `figures`
    minus: str | None = None  # another, for a difference that is paired by repeat
    at_least: float | None = None  # in points
    at_most: float | None = None


class GapTest(_Section):
    text: str
    teacher: str
    pairs: list[tuple[str, str]] = Field(min_length=2)  # from one checkpoint: with the teacher, and without


class Correlation(_Section):
    scores: list[str]  # among `columns`: metrics that are known before training
    over: dict[str, Annotated[list[str], Field(min_length=3)]] = Field(min_length=1)  # sets of arms; the last is drawn


class Method(_Section):
    arm: str
    with_costs: str | None = None  # the baseline's arm that also gets the steps of this one's teacher, search or hints
    premise: str | None = None  # its name among the premises


class Gains(_Section):
    baseline: str  # an arm that runs in every setting
    premises: str  # the shipped experiment that measures them, in settings of the same names
    methods: dict[str, Method] = Field(min_length=1)  # by label


class Job(NamedTuple):
    """One run of an arm."""

    arm: str
    n: int
    setting: str = ""
    tuning: bool = False
    trial: int | None = None

    @property
    def name(self) -> str:
        trial = "" if self.trial is None else f"trial{self.trial}"
        parts = ["tuning" if self.tuning else "", self.setting, self.arm, trial, str(self.n)]
        return "-".join(part for part in parts if part)


class Experiment(_Section):
    title: str
    every_run: str  # flags for all arms
    arms: dict[str, Arm] = Field(min_length=1)
    settings: dict[str, Setting] = Field(default={"": Setting(label="", flags="")}, min_length=1)
    tuning: Tuning = Tuning()
    budget: PositiveInt | None = None  # environment steps at which arms are compared; without one, at their ends
    claims: list[Claim] = []
    columns: dict[str, str] = {}  # a key of a record's figures -> its heading in the table of arms
    figures: dict[str, str] = {}  # ARM.KEY, a share in that arm's figures -> its text
    premises: dict[str, list[Condition]] = {}  # by name: what must all hold in a setting
    gains: Gains | None = None  # the table begins with these, and the figure shows them
    gap_test: GapTest | None = None
    correlation: Correlation | None = None
    along_stream: bool = False  # curves are of final test success along the stream of tasks, instead of training
    _best_trials: dict[tuple[str, str], int] = {}  # by setting and arm, once `final_jobs` has been told them

    def arms_in(self, setting: str) -> dict[str, Arm]:
        return {name: arm for name, arm in self.arms.items() if not arm.settings or setting in arm.settings}

    def is_compared(self, arm: str) -> bool:
        """Whether its test success is reported. Other arms only serve these, or measure something else."""
        in_claims = any(arm in (claim.arm, claim.above) for claim in self.claims)
        return bool(self.arms[arm].label or self.arms[arm].trials or in_claims)

    def command(self, job: Job) -> str:
        """What follows `python -m`, with each $NAME still in it. A later flag overrides an earlier one."""
        arm = self.arms[job.arm]
        module, _, own_flags = arm.run.strip().partition(" ")
        setting = self.settings[job.setting]
        parts = [module, self.every_run, setting.flags]
        if job.tuning:
            parts.append(self.tuning.flags if setting.tuning is None else setting.tuning)
        parts += [own_flags, arm.settings.get(job.setting, "")]
        if job.trial is not None:
            parts.append(arm.trials[job.trial])
        return " ".join(" ".join(parts).split())

    def needs(self, job: Job) -> dict[str, Job]:
        """By arm, the runs whose folders its command names."""
        needs = {}
        for name in Template(self.command(job)).get_identifiers():
            if name in self.arms:
                trial = self._best_trials.get((job.setting, name))
                needs[name] = Job(name, 1 if self.arms[name].once else job.n, job.setting, job.tuning, trial)
        return needs

    def with_needs(self, jobs: list[Job]) -> list[Job]:
        """These jobs, each after all that it builds on."""
        ordered = []
        for job in jobs:
            ordered += [*self.with_needs(list(self.needs(job).values())), job]
        return list(dict.fromkeys(ordered))

    def tuning_jobs(self) -> list[Job]:
        jobs = []
        for setting in self.settings:
            for name, arm in self.arms_in(setting).items():
                for trial, seed in product(range(len(arm.trials)), self.tuning.seeds):
                    jobs.append(Job(name, seed, setting, tuning=True, trial=trial))
        return self.with_needs(jobs)

    def final_jobs(self, best_trials: dict[tuple[str, str], int]) -> list[Job]:
        """The runs that are reported. `best_trials` is by setting and arm."""
        self._best_trials = best_trials
        jobs = []
        for setting in self.settings:
            for name, arm in self.arms_in(setting).items():
                trial = best_trials.get((setting, name))
                jobs += [Job(name, n, setting, trial=trial) for n in range(1, arm.repeats + 1)]
        return jobs


def read(path: Path) -> Experiment:
    try:
        experiment = Experiment.model_validate(load_yaml(path.read_bytes()))
        experiment.arms = _swept(experiment.arms)
        _check_arms(experiment)
        _check_report(experiment)
        return experiment
    except ValidationError as error:
        problem = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'the file'}: {e['msg']}" for e in error.errors())
    except (yaml.YAMLError, UsageError) as error:
        problem = str(error)
    raise UsageError(f"{path} is not an experiment, as docs/lab.md describes one.\n{problem}")


def _swept(arms: dict[str, Arm]) -> dict[str, Arm]:
    swept = {}
    for name, arm in arms.items():
        for values in product(*arm.sweep.values()):  # without a sweep, one empty combination
            flags = "".join(f" --{flag} {value}" for flag, value in zip(arm.sweep, values, strict=True))
            full_name = "-".join([name, *map(str, values)])
            require(full_name not in swept, f"It has two arms named {full_name}. Rename one.")
            swept[full_name] = arm.model_copy(update={"run": arm.run + flags, "label": arm.label and arm.label + flags})
    return swept


def _check_arms(experiment: Experiment) -> None:
    for name, arm in experiment.arms.items():
        require(set(arm.settings) <= set(experiment.settings), f"{name} names a setting that is not in `settings`.")
        require(arm.repeats == 1 or not arm.once, f"{name} has both `once` and `repeats`.")
        trial_counts = {len(other.trials) for other in experiment.arms.values() if other.family == arm.family}
        require(not arm.family or len(trial_counts) == 1, f"The family {arm.family} needs as many trials in each arm.")
    for setting in experiment.settings:
        earlier: dict[str, Arm] = {}
        after_tuning = set()  # the arms that have trials, or build on one that has
        for name, arm in experiment.arms_in(setting).items():
            command = experiment.command(Job(name, 1, setting, tuning=bool(arm.trials)))
            template = Template(" ".join([command, *arm.trials]))
            require(template.is_valid(), f"{name} has a stray $.")
            for need in set(template.get_identifiers()) - {"n", "here"}:
                is_there = need in earlier and (earlier[need].once or earlier[need].repeats >= arm.repeats)
                require(is_there, f"{name} needs an earlier arm {need}, repeated as often or with `once`.")
                if need in after_tuning:
                    require(not arm.trials, f"{name} builds on {need}, which awaits tuning, so it cannot have trials.")
                    after_tuning.add(name)
            if arm.trials:
                after_tuning.add(name)
            earlier[name] = arm


def _check_report(experiment: Experiment) -> None:
    """Fail now, and not after the runs, if the table could not be made."""
    measures = ["final", *experiment.columns]
    at_budget = ["average", "steps_saved"] if experiment.budget else []
    figures = list(experiment.figures)
    for condition in chain(*experiment.premises.values()):
        require((condition.at_least, condition.at_most) != (None, None), "A condition needs `at_least` or `at_most`.")
        figures += [condition.figure, condition.minus or condition.figure]
    named = [figure.rpartition(".")[0] for figure in figures]
    in_every_setting = []
    for claim in experiment.claims:
        is_known = claim.measure in measures + at_budget and claim.against in (None, *measures)
        require(is_known, "A `measure` is final, one of `columns` or, with a `budget`, average or steps_saved.")
        named += [claim.arm, claim.above]
    if experiment.gains:
        is_shipped = Path(__file__).with_name("results").joinpath(experiment.gains.premises, "runs.jsonl").is_file()
        require(is_shipped, f"`gains` needs the premises of an experiment in lab/, not {experiment.gains.premises}.")
        in_every_setting.append(experiment.gains.baseline)
        for method in experiment.gains.methods.values():
            named += [method.arm, method.with_costs or method.arm]
    if experiment.gap_test:
        in_every_setting += [experiment.gap_test.teacher, *chain(*experiment.gap_test.pairs)]
    if experiment.correlation:
        require(set(experiment.correlation.scores) <= set(experiment.columns), "`scores` must be among `columns`.")
        in_every_setting += chain(*experiment.correlation.over.values())
    unknown = set(named) - set(experiment.arms)
    for setting in experiment.settings:
        unknown |= set(in_every_setting) - set(experiment.arms_in(setting))
    require(not unknown, f"It names arms that it does not have: {', '.join(sorted(unknown))}.")
