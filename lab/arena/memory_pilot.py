"""`python -m lab.arena.memory_pilot`: can the arena's students use a retrieved memory? On the tuning games.

The memory is as kind as we can make it: the expert's successes on all training games, in the one format of a trajectory
that the models know. The nearest has the same type of task, and then the same target, room and destination if any does.
The scripted players show what a perfect reader would gain: they first look where the nearest game's objects lay.
"""

import random
from functools import partial

import pi_selection
from common.episodes import Episode, flatten, success_rate
from common.run import saved
from common.run.command_line import errors_as_messages
from common.settings import Settings
from envs import alfworld_rules
from lab.arena import games
from lab.arena.players import Exchange, Habits, leads_in, play

_SAMPLES = 4


def _likeness(task: str, other: str) -> list[bool]:
    def parts(game: str) -> list[str]:
        task_type, target, _, destination, room = game.split("/")[1].split("-")
        return [task_type, target, room, destination]

    return [ours == theirs for ours, theirs in zip(parts(task), parts(other), strict=True)]


def _as_hint(episode: Episode) -> str:
    return pi_selection.ATTEMPT + "\n".join(f"Action: {turn.text}" for turn in episode.turns)


def _scripted_success(tasks: list[str], memories: list[Episode] | None, wanders: bool) -> float:
    draw, solved = random.Random(0), 0
    for number, task in enumerate(tasks):
        world, habits = alfworld_rules.read(games.file_of(task)), Habits(wanders)
        turns = memories[number].turns if memories else []
        for kind, places in leads_in([Exchange(turn.text, turn.observation, False) for turn in turns]).items():
            habits.leads[kind] = [place for place in places if place in world.locations]
        solved += sum(play(world, habits, 0, draw)[0].solved for _ in range(_SAMPLES))
    return solved / (_SAMPLES * len(tasks))


def main() -> None:
    tasks = games.ids("tuning")
    for student in ("tiny-alfworld-early", "tiny-alfworld"):
        with saved.player(Settings(student, games.__file__, max_turns=30, max_new_tokens=6)) as player:
            player.hint_role = "system"
            memory = {episode.task: episode for episode in player.demonstrate(games.ids("train")) if episode.success}
            nearest = [memory[max(memory, key=partial(_likeness, task))] for task in tasks]
            hints = {
                "no memory": None,
                "the nearest other game": [_as_hint(episode) for episode in nearest],
                "the game's own solution": [_as_hint(episode) for episode in player.demonstrate(tasks)],
            }
            for name, hint in hints.items():
                episodes = flatten(player.play(tasks, _SAMPLES, "pilot", temperature=0.4, hint=hint))
                print(f"{student}, {name}: {success_rate(episodes):.1%} of {len(episodes)} episodes", flush=True)
    for wanders in (False, True):
        without, with_memory = (_scripted_success(tasks, memories, wanders) for memories in (None, nearest))
        print(f"The {'wandering' if wanders else 'careful'} player: {without:.1%}, and {with_memory:.1%} with memory")


if __name__ == "__main__":
    with errors_as_messages():
        main()
