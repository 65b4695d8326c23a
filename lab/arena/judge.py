"""A judge of error steps on the training games, for `pi_selection.py --judge lab.arena.judge:judge`.

The scripted careful player follows the attempt. Once the object is in sight or in hand there is one right thing to do,
and any other command is a *blunder*. While the object is still to be found, a command is a *waste* if it is invalid, or
leads to a receptacle that was visited before or cannot hold the object. An unlucky search is no error.
"""

import random
import re
from functools import cache

from envs import alfworld_rules
from envs.alfworld_rules import Game, World
from lab.arena import games
from lab.arena.dealing import kind_of
from lab.arena.players import Habits, Scripted


def judge(prompt: str) -> str:
    """Blames the first two blunders or, if there is none, the first two wastes. It reads what a model would."""
    steps = re.findall(r"Action \d+: (.*)\nObservation: (.*)", prompt)
    for opening, world in _training_games():
        if opening in prompt and _replays(world, steps):  # several games can begin alike
            return "Steps: " + ", ".join(map(str, error_steps(world, [command for command, _ in steps])[:2]))
    return ""


def error_steps(world: World, commands: list[str]) -> list[int]:
    """Counted from 1."""
    game, careful = follow(world, [])
    blunders, wastes = [], []
    visited = set()
    for step, command in enumerate(commands, 1):
        advice = careful.choose() or ""
        is_found = game.held or advice.startswith(("take", "use"))
        valid = game.act(command)
        if valid:
            careful.observe(command)
        if is_found:
            if not valid or re.sub(r" \d+", "", command) != re.sub(r" \d+", "", advice):  # any mug or shelf will do
                blunders.append(step)
        elif not valid:
            wastes.append(step)
        elif command.startswith("go to"):
            if careful.place in visited or (kind_of(careful.place), world.goal.target) not in world.can_contain:
                wastes.append(step)
            visited.add(careful.place)
    return blunders or wastes


def follow(world: World, commands: list[str]) -> tuple[Game, Scripted]:
    """The game after these commands, and the careful player ready to go on from there."""
    game = Game(world)
    careful = Scripted(game, Habits(closes=False), random.Random(0))
    for command in commands:
        if game.act(command):
            careful.observe(command)
    return game, careful


def _replays(world: World, steps: list[tuple[str, str]]) -> bool:
    game = Game(world)
    for command, observation in steps:
        game.act(command)
        if game.feedback != observation:
            return False
    return True


@cache
def _training_games() -> list[tuple[str, World]]:
    worlds = [alfworld_rules.read(games.file_of(task)) for task in games.ids("train")]
    return [(Game(world).initial_observation, world) for world in worlds]
