"""ALFWorld's rules in plain Python, for the official game files. They follow the authors' engine, quirks included.

`read` turns a game file into a `World`, which never changes, and a `Game` is one episode in it. Objects and receptacles
go by the names that a player sees, such as "mug 2". Predicates keep the names of the game files, in lower case.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from envs import UsageError

# verb -> (what an object must be, the type of receptacle that does it, what the object then is, and is no longer)
TREATMENTS = {
    "clean": ("cleanable", "sinkbasin", "isclean", ""),
    "heat": ("heatable", "microwave", "ishot", "iscool"),
    "cool": ("coolable", "fridge", "iscool", "ishot"),
}
_CHANGING = ("opened", "istoggled", "issliced", "isclean", "ishot", "iscool")
_FIXED = (
    "openable",
    "pickupable",
    "toggleable",
    "sliceable",
    "isreceptacleobject",
    "cleanable",
    "heatable",
    "coolable",
)


@dataclass(frozen=True)
class Goal:
    sentence: str
    target: str  # a type of object
    destination: str  # a type of receptacle, or of lamp
    treatment: str = ""  # clean, heat or cool
    count: int = 1  # of objects in one receptacle. 0 asks to hold one, beside a lamp that is on


@dataclass(frozen=True)
class World:
    goal: Goal
    start: str  # the agent's location
    locations: dict[str, str]  # of each receptacle, in the order of the initial observation. Several can share one
    contents: dict[str, list[str]]  # of each receptacle. An object can be in several
    lying: dict[str, list[str]]  # the objects at each location, which need not be that of their receptacle
    nested: dict[str, list[str]]  # the objects inside an object, such as a bowl
    types: dict[str, set[str]]  # of each name
    can_contain: set[tuple[str, str]]  # (type of receptacle, type of object)
    that_are: dict[str, set[str]]  # by predicate, such as `openable`: the names of which it holds at the start
    order: dict[str, int]  # of names in a list
    help: str | None  # the answer to `help`, if the game has that command


@lru_cache(maxsize=1024)
def read(path: Path) -> World:
    """`path` is a game.tw-pddl."""
    try:
        game = json.loads(path.read_bytes())
        initial, goal = game["pddl_problem"].lower().split("(:init")[1].split("(:goal")
        return _world(initial, goal, game["grammar"])
    except (ValueError, KeyError, IndexError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not an ALFWorld game of the six types ({error!r}).") from None


def _world(initial: str, goal: str, grammar: str) -> World:
    facts: dict[str, list[list[str]]] = defaultdict(list)  # by predicate: each fact's arguments
    for fact in re.findall(r"\(([^()]+)\)", initial):
        predicate, *arguments = fact.split()
        facts[predicate].append(arguments)
    typed = facts["objecttype"] + facts["receptacletype"]
    names = _names(sorted({identifier for identifier, _ in typed}))

    def grouped(predicate: str) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for thing, holder in sorted({tuple(fact) for fact in facts[predicate]}):
            groups[names.get(holder, holder)].append(names[thing])
        return dict(groups)

    types = defaultdict(set)
    for identifier, kind in typed:
        types[names[identifier]].add(kind.removesuffix("type"))
    help_text = re.search(r'"help.feedback".*?"rhs": (".*?")\n', grammar, re.DOTALL)
    return World(
        goal=_goal(goal, grammar),
        start=facts["atlocation"][0][1],
        locations={names[receptacle]: location for receptacle, location in sorted(facts["receptacleatlocation"])},
        contents=grouped("inreceptacle"),
        lying=grouped("objectatlocation"),
        nested=grouped("inreceptacleobject"),
        types=dict(types),
        can_contain={(outer.removesuffix("type"), inner.removesuffix("type")) for outer, inner in facts["cancontain"]},
        that_are={predicate: {names[fact[0]] for fact in facts[predicate]} for predicate in _CHANGING + _FIXED},
        order={name: position for position, name in enumerate(names.values())},
        help=json.loads(help_text[1]).lstrip() if help_text else None,
    )


def _names(identifiers: list[str]) -> dict[str, str]:
    """An id is a type, then coordinates. In the order of the ids, the numbers of each type count down to 1."""
    kinds = [
        identifier.partition("_bar_")[0] + ("basin" if "basin" in identifier else "") for identifier in identifiers
    ]
    left, names = Counter(kinds), {}
    for identifier, kind in zip(identifiers, kinds, strict=True):
        names[identifier] = f"{kind} {left[kind]}"
        left[kind] -= 1
    return names


def _goal(condition: str, grammar: str) -> Goal:
    sentence = json.loads(re.findall(r'"Your task is to: .*"', grammar)[0])
    type_of = dict(re.findall(r"\((?:object|receptacle)type \?(\w+) (\w+)type\)", condition))  # by variable
    if "(istoggled" in condition:
        return Goal(sentence, type_of["o"], type_of["ot"], count=0)
    if "o2" in type_of:
        return Goal(sentence, type_of["o2"], type_of["r"], count=2)
    if "(issliced" in condition or "receptacleobject" in condition:
        raise ValueError("its goal needs slicing or a movable receptacle")
    treatment = next((verb for verb, (_, _, result, _) in TREATMENTS.items() if f"({result}" in condition), "")
    return Goal(sentence, type_of["o"], type_of["r"], treatment)


class Game:
    """One episode. `actions` has the admissible commands, each with its verb, object and receptacle."""

    def __init__(self, world: World):
        self.world, self.location = world, world.start
        self.held: str | None = None
        self.contents = {receptacle: set(world.contents.get(receptacle, [])) for receptacle in world.locations}
        self.that_are = world.that_are | {predicate: set(world.that_are[predicate]) for predicate in _CHANGING}
        self._lying = defaultdict(set, {location: set(things) for location, things in world.lying.items()})
        self._taken_from: set[tuple[str, str]] = set()  # (object, receptacle)
        self.turn, self.last_command = 0, ""
        self.initial_observation = self.feedback = f"{self._room(world.locations)}\n\n{world.goal.sentence}"
        self._refresh()

    def act(self, command: str) -> bool:
        """Carry out a command if it is admissible, and say whether it was."""
        self.turn, self.last_command = self.turn + 1, command
        if command not in self.actions:
            self.feedback = "Nothing happens."
            return False
        self.feedback = self._carry_out(*self.actions[command])
        self._refresh()
        return True

    def facts(self) -> list[tuple[str, ...]]:
        """Those that the authors' expert reads, each as its predicate and then its names."""
        facts: list[tuple[str, ...]] = [("holds", "agent1", self.held)] if self.held else []
        facts += [("inreceptacle", thing, place) for place, things in self.contents.items() for thing in things]
        return facts + [(state, thing) for state in ("isclean", "ishot", "iscool") for thing in self.that_are[state]]

    def is_closed(self, receptacle: str) -> bool:
        return receptacle in self.that_are["openable"] and receptacle not in self.that_are["opened"]

    def is_ready(self, thing: str) -> bool:
        """Whether the goal asks for this object, as it is now."""
        goal = self.world.goal
        if goal.target not in self.world.types[thing]:
            return False
        return not goal.treatment or thing in self.that_are[TREATMENTS[goal.treatment][2]]

    def _refresh(self) -> None:
        self.actions: dict[str, tuple[str, str, str]] = {"look": ("look", "", ""), "inventory": ("inventory", "", "")}
        if self.world.help is not None:
            self.actions["help"] = "help", "", ""
        self._here = []  # the receptacles at the agent's location
        for receptacle, location in self.world.locations.items():
            if location == self.location:
                self._here.append(receptacle)
                self._add_actions_at(receptacle)
            else:
                self.actions[f"go to {receptacle}"] = "go", "", receptacle
        if self.held:
            self.actions[f"examine {self.held}"] = "examine", self.held, ""  # no other object can be examined
            if self.world.types[self.held] & {"knife", "butterknife"}:
                for thing in self._lying[self.location] & self.that_are["sliceable"]:
                    self.actions[f"slice {thing} with {self.held}"] = "slice", thing, ""
        self.solved = self._is_solved()

    def _add_actions_at(self, receptacle: str) -> None:
        actions, held, types = self.actions, self.held, self.world.types
        closed = self.is_closed(receptacle)
        actions[f"examine {receptacle}"] = "examine", "", receptacle
        if receptacle in self.that_are["openable"]:
            verb = "open" if closed else "close"
            actions[f"{verb} {receptacle}"] = verb, "", receptacle
        for thing in self.contents[receptacle] & self.that_are["toggleable"]:
            actions[f"use {thing}"] = "use", thing, receptacle
        if not held:
            if not closed:
                for thing in self.contents[receptacle] & self.that_are["pickupable"]:
                    actions[f"take {thing} from {receptacle}"] = "take", thing, receptacle
            return
        fits = any((outer, inner) in self.world.can_contain for outer in types[receptacle] for inner in types[held])
        if fits and not closed:
            actions[f"move {held} to {receptacle}"] = "move", held, receptacle
        for verb, (able, machine, _, _) in TREATMENTS.items():
            if held in self.that_are[able] and machine in types[receptacle]:  # it need not be open
                actions[f"{verb} {held} with {receptacle}"] = verb, held, receptacle

    def _is_solved(self) -> bool:
        goal, types = self.world.goal, self.world.types
        if goal.count == 0:
            lamps = [lamp for place in self._here for lamp in self.contents[place] & self.that_are["istoggled"]]
            return bool(self.held and self.is_ready(self.held)) and any(goal.destination in types[x] for x in lamps)
        destinations = [things for place, things in self.contents.items() if goal.destination in types[place]]
        return any(sum(map(self.is_ready, things)) >= goal.count for things in destinations)

    def _carry_out(self, verb: str, thing: str, receptacle: str) -> str:
        """Change the state, and return what the player is told."""
        match verb:
            case "go":
                self.location = self.world.locations[receptacle]
                return f"You arrive at {receptacle}. {self._receptacle(receptacle)}"
            case "open":
                self.that_are["opened"].add(receptacle)
                return f"You open the {receptacle}. {self._receptacle(receptacle)}"
            case "close":
                self.that_are["opened"].remove(receptacle)
                return f"You close the {receptacle}."
            case "take":
                self.held = thing
                self.contents[receptacle].remove(thing)
                self._lying[self.location].discard(thing)
                self._taken_from.add((thing, receptacle))
                return f"You pick up the {thing} from the {receptacle}."
            case "move":
                self.held = None
                self.contents[receptacle].add(thing)
                self._lying[self.location].add(thing)
                self._taken_from.discard((thing, receptacle))
                return f"You move the {thing} to the {receptacle}."
            case "clean" | "heat" | "cool":
                _, _, result, opposite = TREATMENTS[verb]
                self.that_are[result].add(thing)
                if opposite:
                    self.that_are[opposite].discard(thing)
                return f"You {verb} the {thing} using the {receptacle}."
            case "use":
                self.that_are["istoggled"].add(thing)  # for good: no lamp goes off again
                return f"You turn on the {thing}."
            case "slice":
                self.that_are["issliced"].add(thing)
                return f"You sliced the {thing} with the {self.held}."
            case "examine":
                return self._object(thing) if thing else self._receptacle(receptacle)
            case "inventory":
                return f"You are carrying: a {self.held}." if self.held else "You are not carrying anything."
            case "look":
                return self._surroundings()
        return str(self.world.help)

    def _room(self, receptacles: Iterable[str]) -> str:
        return f"You are in the middle of a room. Looking quickly around you, you see {self._list(receptacles)}."

    def _surroundings(self) -> str:
        if not self._here:
            return self._room([])  # the engine lists the receptacles only in the initial observation
        # It knows that an object is not in a receptacle only if it was taken from there.
        loose = [x for x in self._lying[self.location] for place in self._here if (x, place) in self._taken_from]
        return f"You are facing the {self._list(self._here, '')}. Next to it, you see {self._list(loose)}."

    def _receptacle(self, name: str) -> str:
        if self.is_closed(name):
            return f"The {name} is closed."
        where = f"The {name} is open. In it" if name in self.that_are["openable"] else f"On the {name}"
        return f"{where}, you see {self._list(self.contents[name])}."

    def _object(self, name: str) -> str:
        holds = {predicate for predicate, names in self.that_are.items() if name in names}
        if "isreceptacleobject" in holds:
            return f"This is a normal {name}. In it, you see {self._list(self.world.nested.get(name, []))}."
        states = " and ".join(state for state in ("hot", "cool", "clean") if f"is{state}" in holds)
        if "issliced" in holds:
            return f"This is a {states} sliced {name}." if states else f"This is a sliced {name}."
        if states:
            return f"This is a {'cold' if states == 'cool' else states} {name}."
        if {"toggleable", "istoggled"} <= holds:
            return f"This {name} is on."
        return f"There's nothing special about {name}."

    def _list(self, names: Iterable[str], article: str = "a ") -> str:
        items = [article + name for name in sorted(names, key=self.world.order.__getitem__)]
        if len(items) < 2:
            return items[0] if items else "nothing"
        return f"{', '.join(items[:-1])}, and {items[-1]}"
