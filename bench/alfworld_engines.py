"""`python -m bench.alfworld_engines`: ALFWorld's two engines on every game, compared step by step and timed.

Each game is played twice: by each engine's own copy of the expert, and by a player who draws admissible and invalid
commands. Observations, admissible commands, validity, success and the expert's advice must all be equal.
"""

import argparse
import random
import re
import time
from collections import Counter

from tqdm import tqdm

from envs import Env, Step, make

ENGINES = ("upstream", "python")
_RANDOM_TURNS = 100


def engines() -> list[Env]:
    return [make("alfworld", {"engine": name, "train_splits": ["train", "valid_train"]}) for name in ENGINES]


def random_command(observation: str, earlier: list[str], draw: random.Random) -> str:
    """The verb is drawn first, so that rare ones come up. One in five is an old or a misspelt command instead."""
    admissible = observation.rpartition("Admissible commands: ")[2].splitlines()[0].split(", ")
    verbs = sorted({command.split()[0] for command in admissible})
    weights = [{"go": 3, "take": 3, "help": 0.1, "inventory": 0.3}.get(verb, 1) for verb in verbs]
    (verb,) = draw.choices(verbs, weights)
    command = draw.choice([command for command in admissible if command.split()[0] == verb])
    if draw.random() < 0.8:
        return command
    renumbered = re.sub(r"\d+", lambda _: str(draw.randint(0, 3)), command)
    return draw.choice([renumbered, draw.choice(earlier or [""]), f"{draw.choice(verbs)} {command.partition(' ')[2]}"])


def compare(envs: list[Env], task: str, by_expert: bool, seconds: dict[str, float]) -> list[str]:
    """Returns the commands, or raises at the first difference. `seconds` gains each engine's time in reset and step."""
    commands: list[str] = []

    def agreed(method: str, *arguments: str) -> Step | str | None:
        answers = []
        for name, env in zip(ENGINES, envs, strict=True):
            started = time.process_time()
            answers.append(getattr(env, method)(*arguments))
            if method != "expert":
                seconds[name] += time.process_time() - started
        if answers[0] != answers[1]:
            raise AssertionError(f"{task}, {method} after {commands}:\n{answers[0]!r}\n{answers[1]!r}")
        return answers[0]

    observation, draw = str(agreed("reset", task)), random.Random(task)
    for _ in range(envs[0].max_turns if by_expert else _RANDOM_TURNS):
        command = agreed("expert") if by_expert else random_command(observation, commands, draw)
        if not isinstance(command, str):
            break
        commands.append(command)
        step = agreed("step", command)
        assert isinstance(step, Step)
        observation = step.observation
        if step.done and by_expert:
            break
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.alfworld_engines", description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth game")
    every = max(parser.parse_args().every, 1)
    envs = engines()
    tasks = [task for split in envs[0].splits().values() for task in split][::every]
    first, again, verbs = dict.fromkeys(ENGINES, 0.0), dict.fromkeys(ENGINES, 0.0), Counter[str]()
    for task in tqdm(tasks, unit="game"):
        commands = compare(envs, task, True, first) + compare(envs, task, False, again)
        verbs.update(command.partition(" ")[0] for command in commands)
    print(f"{len(tasks)} games and {verbs.total()} commands are equal: {dict(verbs.most_common())}")
    for label, seconds in (("The expert's episode, the file read anew", first), ("100 random turns, cached", again)):
        times = ", ".join(f"{name} {1000 * seconds[name] / len(tasks):.1f} ms" for name in ENGINES)
        print(f"{label}: {times}, {seconds['upstream'] / seconds['python']:.0f} times as fast")


if __name__ == "__main__":
    main()
