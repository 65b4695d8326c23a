"""The scripted players that the arena's models imitate. They see what a model sees, and can go on from any state.

The careful one searches as ALFWorld's expert does: the receptacles that can hold the object, last listed first, closing
what it opened. The sloppy one searches at random, and often forgets to clean, heat or cool. The skilled one tries the
likeliest receptacles first, and closes nothing.
"""

import random
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from envs.alfworld_rules import TREATMENTS, Game, World
from lab.arena.dealing import kind_of


class Exchange(NamedTuple):
    command: str
    observation: str
    slip: bool  # not the player's choice. It stays in the chat, but is not trained on


@dataclass
class Habits:
    wanders: bool = False  # searches in a random order
    forgets: bool = False  # the treatment
    closes: bool = True  # what it has opened
    leads: dict[str, list[str]] = field(default_factory=dict)  # by kind of object: where a hint found one
    odds: dict[str, float] = field(default_factory=dict)  # the skilled player's: `Dealer.odds` of the target


class Scripted:
    def __init__(self, game: Game, habits: Habits, draw: random.Random):
        self._game, self._habits = game, habits
        self._order = list(game.world.locations)[::-1]
        if habits.wanders:
            draw.shuffle(self._order)
        self._order.sort(key=lambda place: -habits.odds.get(kind_of(place), 0))
        self._searched: list[str] = []
        self._has_just_opened = False
        self.place = ""  # the receptacle that it last went to

    def observe(self, command: str) -> None:
        """After a command that was carried out."""
        verb, _, rest = command.partition(" ")
        self._has_just_opened = verb == "open"
        if verb in ("go", "open"):
            self.place = rest.removeprefix("to ")
            if not self._game.is_closed(self.place):
                self._searched.append(self.place)

    def choose(self) -> str | None:
        """None if it believes that it is done, or has nowhere left to look."""
        game, goal, held = self._game, self._game.world.goal, self._game.held
        delivered = [x for x in game.contents.get(self.place, []) if self._is_delivered(x, self.place)]
        if not held:
            if goal.count and len(delivered) >= goal.count:
                return None
            return self._fetch(goal.target)
        if kind_of(held) != goal.target:  # put it down again
            fitting = [x for x in [self.place, *self._order] if (kind_of(x), kind_of(held)) in game.world.can_contain]
            return self._put(fitting[0]) if fitting else None
        if goal.count == 0:
            return self._fetch(goal.destination)
        if not (game.is_ready(held) or self._habits.forgets):
            machine = f"{TREATMENTS[goal.treatment][1]} 1"
            treat = f"{goal.treatment} {held} with {machine}"
            return treat if treat in game.actions else f"go to {machine}"
        return self._put(f"{goal.destination} 1")

    def _is_delivered(self, thing: str, place: str) -> bool:
        goal = self._game.world.goal
        is_ready = kind_of(thing) == goal.target if self._habits.forgets else self._game.is_ready(thing)
        return is_ready and place == f"{goal.destination} 1"

    def _put(self, place: str) -> str:
        if f"go to {place}" in self._game.actions:
            return f"go to {place}"
        return f"open {place}" if self._game.is_closed(place) else f"move {self._game.held} to {place}"

    def _fetch(self, kind: str) -> str | None:
        """The next step towards taking an object of this kind, or switching on a lamp."""
        game, here = self._game, self.place

        def wanted_in(place: str) -> list[str]:
            things = [x for x in game.contents[place] if kind_of(x) == kind and not self._is_delivered(x, place)]
            return sorted(things, key=game.world.order.__getitem__)

        things = wanted_in(here) if here and not game.is_closed(here) else []
        if things:
            return f"use {things[0]}" if kind == "desklamp" else f"take {things[0]} from {here}"
        seen_in = [place for place in self._searched[::-1] if wanted_in(place)]
        likely = [place for place in self._order if (kind_of(place), kind) in game.world.can_contain]
        if kind == "desklamp":
            likely = [x for x in self._order if kind_of(x) in ("desk", "dresser", "sidetable", "shelf", "diningtable")]
        to_search = self._habits.leads.get(kind, []) + ([] if self._habits.wanders else likely) + self._order
        places = seen_in + [place for place in to_search if place not in self._searched]
        if here in (places[:1] if seen_in else places) and game.is_closed(here):
            return f"open {here}"
        if self._has_just_opened and self._habits.closes:
            return f"close {here}"
        return next((f"go to {place}" for place in places if f"go to {place}" in game.actions), None)


def play(
    world: World, habits: Habits, slips: float, draw: random.Random, turns: int = 30
) -> tuple[Game, list[Exchange]]:
    """One episode, in which a share `slips` of the commands are mistakes."""
    game = Game(world)
    player, exchanges = Scripted(game, habits, draw), list[Exchange]()
    while len(exchanges) < turns and not game.solved:
        intended = player.choose()
        if not intended:
            break
        command = _slip(intended, game, player.place, draw) if draw.random() < slips else intended
        valid = game.act(command)
        if valid:
            player.observe(command)
        exchanges.append(Exchange(command, game.feedback, slip=command != intended or not valid))
    return game, exchanges


def leads_in(exchanges: list[Exchange]) -> dict[str, list[str]]:
    """Where an attempt took an object from, or found the lamp."""
    leads: dict[str, list[str]] = {}
    place = ""
    for command, observation, _ in exchanges:
        if observation.startswith("You arrive"):
            place = command.removeprefix("go to ")
        elif observation.startswith(("You pick up", "You turn on")):
            leads.setdefault(command.split()[1], []).append(command.partition(" from ")[2] or place)
    return leads


def _slip(intended: str, game: Game, here: str, draw: random.Random) -> str:
    """The kinds of mistake that a small model makes."""
    elsewhere = draw.choice(list(game.world.locations))
    thing, here = game.held or f"{game.world.goal.target} {draw.randint(1, 3)}", here or elsewhere
    handling = sorted(command for command, (verb, _, _) in game.actions.items() if verb in ("take", "move", "close"))
    hopeful = [f"take {thing} from {here}", f"move {thing} to {here}", f"open {here}", "use desklamp 1"]
    hopeful += [f"take {thing} from {here}", f"{draw.choice(list(TREATMENTS))} {thing} with {here}"]
    miscounted = re.sub(r"\d+", lambda number: str(max(int(number[0]) + draw.choice([-1, 0, 1, 2]), 1)), intended)
    absent = f"go to {draw.choice(sorted({kind for kind, _ in game.world.can_contain}))} 1"
    options = [f"go to {elsewhere}", miscounted, absent, draw.choice(hopeful), draw.choice(handling or hopeful)]
    return draw.choices(options, [8, 4, 2, 5, 1])[0]
