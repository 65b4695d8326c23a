"""New games in the rooms of the training games. 190 games are too few to learn from, and their rooms are not."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from envs.alfworld_rules import TREATMENTS, Goal, World

_SENTENCES = {  # the benchmark's two forms for each type of task
    "pick": ("put a {} in {}", "put some {} on {}"),
    "pick_two": ("put two {} in {}", "find two {} and put them in {}"),
    "look": ("look at {} under the {}", "examine the {} with the {}"),
    "clean": ("put a clean {} in {}", "clean some {} and put it in {}"),
    "heat": ("put a hot {} in {}", "heat some {} and put it in {}"),
    "cool": ("put a cool {} in {}", "cool some {} and put it in {}"),
}
TASK_TYPES = tuple(_SENTENCES)


def kind_of(name: str) -> str:
    """A name without its number."""
    return name.partition(" ")[0]


class Dealer:
    """Puts a room's objects in new places, as often as the real games have them there, and sets a new goal."""

    def __init__(self, worlds: list[World]):
        self._worlds = worlds
        found, chances = Counter[tuple[str, str]](), Counter[tuple[str, str]]()  # by (object, receptacle), as kinds
        for world in worlds:
            pairs = [(kind_of(x), kind_of(place)) for place, things in world.contents.items() for x in things]
            found.update(pairs)
            chances.update({(thing, kind_of(place)) for thing, _ in pairs for place in world.locations})
        self._rates = {pair: count / (chances[pair] + 1) for pair, count in found.items()}
        self._turns = Counter[tuple[str, str]]()  # that searching all such receptacles takes, in the rooms with one
        for world in worlds:
            for thing in {kind_of(x) for things in world.contents.values() for x in things}:
                for place in world.locations:
                    self._turns[thing, kind_of(place)] += 2 if place in world.that_are["openable"] else 1
        self._found = found

    def odds(self, thing: str) -> dict[str, float]:
        """By kind of receptacle: how many objects of this kind a turn of searching there finds, in the real games."""
        return {place: self._found[x, place] / turns for (x, place), turns in self._turns.items() if x == thing}

    def deal(self, draw: random.Random, types: Sequence[str] = TASK_TYPES) -> tuple[str, World]:
        """One of these types of task, all equally likely, and a game of that type."""
        task_type = draw.choice(types)
        while True:
            room = draw.choice(self._worlds)
            machine = TREATMENTS[task_type][1] if task_type in TREATMENTS else None
            if machine and f"{machine} 1" not in room.locations:
                continue
            if task_type == "look" and "desklamp 1" not in room.types:
                continue
            world = self._rearranged(room, draw)
            goal = _draw_goal(world, task_type, draw)
            if goal:
                return task_type, replace(world, goal=goal)

    def _rearranged(self, room: World, draw: random.Random) -> World:
        counts = Counter(map(kind_of, room.locations))
        for kind, count in counts.items():  # so that no room is known by its number of drawers
            if draw.random() < 0.3:
                counts[kind] = draw.randint(0 if count == 1 and draw.random() < 0.3 else 1, count)
        locations = {name: at for name, at in room.locations.items() if int(name.split()[1]) <= counts[kind_of(name)]}
        contents: dict[str, list[str]] = {}
        for thing in sorted({thing for things in room.contents.values() for thing in things}):
            weights = [self._rates.get((kind_of(thing), kind), 0) if counts[kind] else 0 for kind in counts]
            if any(weights):
                (kind,) = draw.choices(list(counts), weights)
                contents.setdefault(f"{kind} {draw.randint(1, counts[kind])}", []).append(thing)
        return replace(room, locations=locations, contents=contents, lying={})


def _draw_goal(world: World, task_type: str, draw: random.Random) -> Goal | None:
    """One that can be reached and is not reached yet, if the room has any."""
    treatment = task_type if task_type in TREATMENTS else ""
    count = {"look": 0, "pick_two": 2}.get(task_type, 1)
    placed = [(thing, kind_of(place)) for place, things in world.contents.items() for thing in things]
    able = world.that_are[TREATMENTS[treatment][0] if treatment else "pickupable"] & world.that_are["pickupable"]
    available = Counter(kind_of(thing) for thing, _ in placed if thing in able)
    targets = [kind for kind, number in available.items() if number >= count]
    if not targets or (treatment and f"{TREATMENTS[treatment][1]} 1" not in world.locations):
        return None
    target = draw.choice(targets)
    if task_type == "look":
        destinations = [kind_of(thing) for thing, _ in placed if thing == "desklamp 1"]
    else:
        holding_one = set() if treatment else {kind for thing, kind in placed if kind_of(thing) == target}
        kinds = set(map(kind_of, world.locations)) - holding_one
        destinations = sorted(kind for kind in kinds if (kind, target) in world.can_contain)
    if not destinations:
        return None
    destination = draw.choice(destinations)
    sentence = draw.choice(_SENTENCES[task_type]).format(target, destination)
    return Goal(f"Your task is to: {sentence}.", target, destination, treatment, count)
