"""The scripted agent that `tiny-evolver` imitates by SFT: it speaks every role's format, and has poor judgement.

As a selector it takes 30% of the notes, at random. As a writer it takes a wrong guess for a fact at times. As a
maintainer it looks up, merges and deletes blindly. It follows hindsight where it is given some, and as an executor it
tries what its notes say before it guesses. The memory baselines' prompts meet the same judgement.

The agent of `tiny-evolver-tiers` also has the fourth tier. It keeps half of its trajectories, failed or not, and as an
executor it tries any command in one that it is shown.
"""

import json
import random
import re
from dataclasses import replace

import opd_evolver as evolver
from baselines import mem_evolve, reasoning_bank
from common.chat import first_message
from common.privileged.embedding import embedder
from common.privileged.memory import Memory, Record, Trace
from envs.chores import JOBS, MACHINES, PLACES, THINGS, Chores
from lab._answers import WORKED

Exchange = tuple[str, str, bool]  # a reply, the answer to it, and whether the reply was a slip, which is not trained on

_PICKS, _WRITES_TRUTH, _SLIPS = 0.3, 0.85, 0.1
_WORDS = embedder("words")
_CONFIG = evolver.Config(**evolver.LAPTOP)


class _World(Chores):
    keeps_trajectories = False  # the agent that lives in it


def dialogue(draw: random.Random, world: int, keeps_trajectories: bool = False) -> tuple[str, list[Exchange]]:
    """A first message and the turns that follow, in one of the roles."""
    env = _World(world, mistakes=draw.choice([3, 6, 6, 6]))
    env.keeps_trajectories = keeps_trajectories
    task = draw.choice([task for split in env.splits().values() for task in split])
    roles = {_execute: 45, _write: 22, _select: 16, _maintain: 3, _write_lessons: 7, _pick: 5}
    if keeps_trajectories:  # the memory baselines have none, and the selector has new labels to learn
        roles |= {_select: 35, _write_lessons: 0, _pick: 0}
    (role,) = draw.choices(list(roles), list(roles.values()))
    return role(draw, env, task)


def alternatives(command: str) -> list[str]:
    """The same command with each place, or each machine."""
    start, _, where = command.rpartition(" the ")
    return [f"{start} the {option}" for option in (PLACES if where in PLACES else MACHINES)]


def _note(command: str, value: float = 0.0) -> Record:
    """Where a thing lies is a tip, where it belongs a skill, and a job's machine a tool."""
    verb, _, thing = command.split()[:3]
    tier = {"take": "tip", "put": "skill"}.get(verb, "tool")
    return Record(tier, f"to {verb}" if tier == "tool" else f"this {thing}", command, value=value)


def _value(draw: random.Random, true: bool) -> float:
    """Attribution is noisy, and has no evidence on many notes."""
    return 0.0 if draw.random() < 0.2 else round(draw.uniform(0.02, 0.5) * (-1) ** (true == (draw.random() < 0.2)), 2)


def _some_notes(draw: random.Random, env: _World, task: str, most: int, truth: float = 0.5) -> list[Record]:
    """Up to `most` of each tier, true and false, on what the task needs."""
    take, *jobs, put = env.solution(task)
    notes = []
    for commands in ([take], [put], jobs):
        for _ in range(draw.randint(0, most) if commands else 0):
            command = draw.choice(commands)
            said = command if draw.random() < truth else draw.choice(alternatives(command))
            notes.append(_note(said, _value(draw, said == command)))
    for _ in range(draw.randint(0, most) if env.keeps_trajectories else 0):
        other = task if draw.random() < 0.5 else _with_any_thing(draw, task)
        notes.append(_trajectory(draw, _experience(draw, env, other, [], draw.choice([0, 0, 0.7]))))
    return notes


def _with_any_thing(draw: random.Random, task: str) -> str:
    return " ".join([*task.split()[:-1], draw.choice(THINGS)])


def _trajectory(draw: random.Random, seen: evolver.Experience) -> Record:
    tips = [note for note in _beliefs(draw, seen.steps) if note.tier == "tip"]
    (*_, record), _ = evolver.records_in(json.dumps({"tip": _fields(tips), "keep_trajectory": True}), seen)
    return replace(record, value=_value(draw, seen.success))


def _commands(notes: list[Record]) -> list[str]:
    return [command for note in notes for command in commands_in(note)]


def commands_in(note: Record) -> list[str]:
    """A trajectory has several."""
    return re.sub("^(solved|failed) by ", "", note.body).split("; ")


def _search(
    draw: random.Random, env: _World, task: str, hinted: list[str], luck: float, slips: float
) -> list[Exchange]:
    """It tries the `hinted` commands, in any order, and then guesses. It repeats nothing."""
    env.reset(task)
    exchanges: list[Exchange] = []
    for _ in range(env.max_turns):
        tried = [command for command, _, _ in exchanges]
        options = [option for option in alternatives(env.expert()) if option not in tried]
        command = env.expert() if draw.random() < luck else draw.choice(options)  # a model cannot tell luck apart
        command = draw.choice([said for said in hinted if said in options] or [command])
        if slip := draw.random() < slips:
            command = draw.choice(alternatives(command))
        step = env.step(command)
        exchanges.append((command, step.observation, slip))
        if step.done:
            break
    return exchanges


def _experience(draw: random.Random, env: _World, task: str, notes: list[Record], luck: float) -> evolver.Experience:
    steps = [(command, answer) for command, answer, _ in _search(draw, env, task, _commands(notes), luck, 0.05)]
    success = steps[-1][1] == WORKED[-1]
    return evolver.Experience(task, env.task_type(task), env.reset(task), [], [], steps, success)


def _execute(draw: random.Random, env: _World, task: str) -> tuple[str, list[Exchange]]:
    weights = [15, 50, 0, 50] if env.keeps_trajectories else [15, 50, 7, 28]
    (view,) = draw.choices(["none", "notes", "skills", "hindsight"], weights)
    notes = _some_notes(draw, env, task, draw.choice([1, 2, 3]), 0.5 if view == "notes" else 0.8)
    hint, hinted = "", list[str]()
    if view == "notes":
        notes = draw.sample(notes, len(notes)) if draw.random() < 0.3 else notes
        hint, hinted = evolver.notes(notes), _commands(notes)
    elif view == "skills":
        hinted = env.solution(task)[: draw.choice([1, 2, 4, 4, 4])]
        hint = " ".join(f"You can {command}." for command in hinted)
    elif view == "hindsight":
        for _ in range(draw.randint(0, 20) if env.keeps_trajectories else 0):  # they fill most of a real hindsight
            notes.append(_trajectory(draw, _experience(draw, env, _with_any_thing(draw, task), [], 0.2)))
        notes = [replace(note, id=id, value=draw.uniform(0.02, 0.5)) for id, note in enumerate(notes)]
        other = task if draw.random() < 0.9 else _with_any_thing(draw, task)
        solved = _experience(draw, env, other, [], draw.choice([1, 1, 0.7, 0.4]))
        hint = evolver.execute_hindsight([], notes, solved if solved.success else None)
        hinted = env.solution(task) if solved.success and other == task else _commands(notes)
    exchanges = _search(draw, env, task, hinted, luck=0.25, slips=_SLIPS)
    return first_message(hint, env.instructions, env.reset(task)), exchanges


def _select(draw: random.Random, env: _World, task: str) -> tuple[str, list[Exchange]]:
    memory, notes = Memory(_WORDS), _some_notes(draw, env, task, 3)
    for note in [*notes, *_some_notes(draw, env, task, 3)] * draw.randint(1, 2) or [_note(env.solution(task)[0])]:
        memory.add(note)
    seen = evolver.Experience(task, env.task_type(task), env.reset(task), [], [])
    (found,) = memory.nearest([seen.query], 3, _CONFIG.min_similarity, by_tier=True)
    seen.retrieved = [(note.id, similarity) for note, similarity in found]
    hindsight = evolver.select_hindsight(memory, seen) if draw.random() < 0.6 else ""
    use = [
        label
        for label, (note, _) in evolver.labelled(memory, seen).items()
        if (note.value > 0 if hindsight and note.value else draw.random() < _PICKS)
    ]
    return first_message(hindsight, "", evolver.select_prompt(memory, seen)), _json_reply(use=use)


def _beliefs(draw: random.Random, steps: Trace) -> list[Record]:
    """At most one note of each tier. At times it is any command that was tried, whatever came of it."""
    notes = []
    for tier in evolver.WRITTEN_TIERS:
        tried = [(command, answer) for command, answer in steps if _note(command).tier == tier]
        worked = [step for step in tried if step[1] in WORKED]
        if options := worked if draw.random() < _WRITES_TRUTH else tried:
            command, answer = draw.choice(options)
            notes.append(_note(command, _value(draw, answer in WORKED)))
    return notes


def _write(draw: random.Random, env: _World, task: str) -> tuple[str, list[Exchange]]:
    memory, used = Memory(_WORDS), _some_notes(draw, env, task, draw.choice([0, 1, 2, 3]))
    seen = _experience(draw, env, task, used, draw.choice([0, 0.2]))
    seen.selected = [memory.add(note) for note in used]
    notes, hindsight = _beliefs(draw, seen.steps), ""
    if env.keeps_trajectories and draw.random() < 0.5:
        notes.append(_trajectory(draw, seen))
    if notes and draw.random() < 0.35:
        hindsight, notes = evolver.write_hindsight(notes), [note for note in notes if note.value >= 0]
    by_tier = {tier: _fields([note for note in notes if note.tier == tier]) for tier in evolver.WRITTEN_TIERS}
    reply = _json_reply(**by_tier, keep_trajectory=any(note.tier == "trajectory" for note in notes))
    return first_message(hindsight, "", evolver.write_prompt(memory, seen)), reply


def _write_lessons(draw: random.Random, env: _World, task: str) -> tuple[str, list[Exchange]]:
    seen = _experience(draw, env, task, _some_notes(draw, env, task, draw.choice([0, 1, 2])), draw.choice([0, 0.3]))
    notes = _beliefs(draw, seen.steps)
    if seen.success and draw.random() < 0.7:
        reply = _json_reply(strategic=_fields(notes[:1]), operational=_fields(notes[1:]))
        return mem_evolve.write_prompt(seen.goal, seen.steps), reply
    return reasoning_bank.write_prompt(seen.goal, seen.steps, seen.success), _json_reply(lessons=_fields(notes))


def _pick(draw: random.Random, env: _World, task: str) -> tuple[str, list[Exchange]]:
    notes = [*_some_notes(draw, env, task, 4), _note(env.solution(task)[0])]
    offered = draw.sample(notes, min(len(notes), 9))
    use = [f"note{number}" for number in range(1, len(offered) + 1) if draw.random() < _PICKS]
    return mem_evolve.pick_prompt(env.reset(task), offered), _json_reply(use=use[:5], advice="")


def _maintain(draw: random.Random, env: _World, task: str) -> tuple[str, list[Exchange]]:
    tasks, first = draw.sample(env.splits()["train"], _CONFIG.maintain_every), int(10 ** draw.uniform(0, 3.6))
    notes = [note for other in [task, *tasks[:6]] for note in _some_notes(draw, env, other, 2)]
    notes = [*draw.sample(notes, len(notes)), _note(f"{draw.choice(JOBS)} it in the {draw.choice(MACHINES)}")]
    memory = Memory(_WORDS, [replace(n, id=id, n_selected=draw.randint(0, 30)) for id, n in enumerate(notes, first)])
    recent = [evolver.Experience(t, "", env.reset(t), [], [], success=draw.random() < 0.5) for t in tasks]
    hindsight = evolver.maintain_hindsight(_CONFIG, memory) if draw.random() < 0.4 else ""
    message = first_message(hindsight, "", evolver.maintain_prompt(_CONFIG, memory, recent))

    newest, worst = evolver.newest(_CONFIG, memory)[0], min(memory.records.values(), key=lambda note: note.value)
    plan: list[dict[str, object]] = []
    if hindsight:
        plan += [{"op": "delete", "id": worst.id}] * (worst.value < 0)
    elif draw.random() < 0.3:
        plan.append({"op": "delete", "id": newest.id})
    elif draw.random() < 0.7:
        plan.append({"op": "lookup", "query": newest.key})
        (kept, _), *others = memory.nearest([newest.key], 5)[0]
        if others and draw.random() < 0.5:
            plan.append({"op": "merge", "ids": [kept.id, others[0].record.id], **_fields([kept])[0]})
    replies = [json.dumps(operation) for operation in [*plan, {"op": "done"}]]
    return message, [(reply, evolver.operate(memory, reply)[0], False) for reply in replies]


def _fields(notes: list[Record]) -> list[dict[str, str]]:
    return [{"key": note.key, "body": note.body} for note in notes]


def _json_reply(**fields: object) -> list[Exchange]:
    return [(json.dumps(fields), "", False)]
