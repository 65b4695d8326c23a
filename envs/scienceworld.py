"""ScienceWorld: school science experiments in a house of ten rooms, on the upstream simulator.

Its wrapper starts a JVM for each running episode, and lists every valid action after each step. Here all episodes
of a process share one JVM. The simulator keeps its random generator and its counter of objects in globals, so each
episode has its own, which are put in place before it moves. The tests check that the transcripts equal upstream's.

The splits are our own: `train` and `seen` have upstream's training and test variations of 20 types of task, and
`unseen` has 10 other types. The world is upstream's `easy` one, and the limit counts turns, not ticks. Success is the
full score. A wrong `focus on` ends the task but keeps the score so far, where upstream gives -100.
"""

import importlib.util
import os
import random
import re
import shutil
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from envs import NotInstalledError, Step, UsageError, require_packages
from envs._expert import WithThought
from envs._infrastructure import infrastructure


class _Topic(NamedTuple):
    variations: dict[str, int]  # of each task type, in the upstream order. The last type is never trained on
    skill: str


_TOPICS = (
    _Topic(
        {"boil": 30, "melt": 30, "freeze": 30, "change-the-state-of-matter-of": 30},
        "Get the substance into the metal pot from the kitchen's cupboard; water comes from an activated sink. Focus "
        "on the substance, not the pot. Heat it on the activated stove, or for metals in the foundry's blast furnace; "
        "cool it in the freezer. Then wait until it changes. If a device is broken, find another.",
    ),
    _Topic(
        {
            "use-thermometer": 540,
            "measure-melting-point-known-substance": 436,
            "measure-melting-point-unknown-substance": 300,
        },
        "Pick up the thermometer in the kitchen and focus on it. Then find the substance, focus on it and `use "
        "thermometer on X`. For a melting point, heat the solid in a pot and measure until it turns liquid. Choose a "
        "box only after comparing the reading with the task's threshold.",
    ),
    _Topic(
        {
            "power-component": 20,
            "power-component-renewable-vs-nonrenewable-energy": 20,
            "test-conductivity": 900,
            "test-conductivity-of-unknown-substances": 600,
        },
        "Focus on the named thing first. Wires, a battery and bulbs are in the workshop. Close a loop with commands "
        "like `connect battery anode to red wire terminal 1`: a wire has terminal 1 and 2, a device an anode and a "
        "cathode. A solar panel works only outside. A substance in the loop conducts if the bulb is on after a wait.",
    ),
    _Topic(
        {"find-living-thing": 300, "find-non-living-thing": 300, "find-plant": 300, "find-animal": 300},
        "Animals and their eggs are outside, plants in the greenhouse, and non-living things anywhere. Focus on one "
        "thing of the right kind, pick it up (a plant in its pot), go to the named room and move it to the named box.",
    ),
    _Topic(
        {"grow-plant": 126, "grow-fruit": 126},
        "Take the seed jar to the greenhouse. Move a seed to a flower pot with soil (dig some outside with the shovel "
        "if there is none) and wait. Fruit needs two plants in flower and bees: open the bee hive and shut the doors.",
    ),
    _Topic(
        {"chemistry-mix": 32, "chemistry-mix-paint-secondary-color": 36, "chemistry-mix-paint-tertiary-color": 36},
        "Read the recipe if there is one; paints are in the art studio. Put the ingredients, and nothing else, into "
        "one container and `mix` that container. Focus on a product only after it has appeared. A tertiary colour is "
        "a secondary one mixed with a primary one.",
    ),
    _Topic(
        {
            "lifespan-longest-lived": 125,
            "lifespan-shortest-lived": 125,
            "lifespan-longest-lived-then-shortest-lived": 125,
        },
        "Go outside and look around. Compare the species by what you know of them, counting eggs and babies as their "
        "species, and focus on them in the order that the task gives.",
    ),
    _Topic(
        {"identify-life-stages-1": 14, "identify-life-stages-2": 10},
        "Find the named species outside. Focus on its earliest stage, then on each later one in order. If a stage is "
        "not there yet, wait and look again.",
    ),
    _Topic(
        {
            "inclined-plane-determine-angle": 168,
            "inclined-plane-friction-named-surfaces": 1386,
            "inclined-plane-friction-unnamed-surfaces": 162,
        },
        "Move the block to one plane, wait, and look at the plane to see how far it has slid. Give the other plane "
        "the same time. The block is faster where it is steeper or there is less friction. Only then focus on a plane.",
    ),
    _Topic(
        {"mendelian-genetics-known-plant": 120, "mendelian-genetics-unknown-plant": 480},
        "Grow the seeds in separate flower pots in the greenhouse, shut the doors and open the bee hive. Plant the "
        "seeds of their fruit. The trait that most of these offspring show is dominant. Only then focus on a box.",
    ),
)
_VARIATIONS = {kind: count for topic in _TOPICS for kind, count in topic.variations.items()}
_UNSEEN = [list(topic.variations)[-1] for topic in _TOPICS]
_PER_TYPE = {"train": 100, "seen": 5, "unseen": 10}  # the held-out ones are all that the smallest type has
_ROOMS = "kitchen, bathroom, workshop, greenhouse, outside, foundry, art studio, living room, bedroom, hallway"
_INSTRUCTIONS = (
    "Carry out a science task, one command a turn. Commands: `look around`, `look at X`, `look in X`, `inventory`, "
    "`go to ROOM` (next door), `teleport to ROOM`, `open X`, `close X`, `pick up X`, `put down X`, `move X to Y`, "
    "`pour X into Y`, `dunk X into Y`, `mix X`, `activate X`, `deactivate X`, `use X on Y`, `read X`, `wait` (long), "
    "`wait1` (short), `focus on X`, and in electrical tasks `connect X to Y` and `disconnect X`. `focus on X` gives "
    "X as your answer, and a wrong one ends the task. If you are shown numbered choices, reply with a number. "
    f"Rooms: {_ROOMS}."
)
_ASK_REASONING = "Reason briefly in <think> </think> tags, then give one command in <action> </action> tags."
_ASK_BARE = "Reply with one command, such as:\nteleport to kitchen"
_GENERAL_SKILLS = (
    "Never focus on anything but what the task names, and keep to its order. To inspect a thing, `look at` it.",
    "Teleport to a room, then `look around`. Open cupboards, the fridge and drawers to find what is not in view.",
    "Name things as the room's description does. If a command is not understood, reword it instead of repeating it.",
)
_REFUSALS = ("No known action", "ERROR: ", "Ambiguous request")
_LONGEST_ACTION, _LONGEST_OBSERVATION = 300, 4000  # characters
_JAVA_OPTIONS = (
    "-Xms64m -Xmx512m -XX:+UseSerialGC -XX:+ExitOnOutOfMemoryError -XX:TieredStopAtLevel=1 "  # small, on one thread
    "-XX:+UnlockExperimentalVMOptions -XX:hashCode=2 "  # it walks sets of objects, so their hashes must not be random
    "-XX:-UsePerfData -Duser.language=en -Duser.country=US"  # no temporary file, and numbers with a decimal point
)


class ScienceWorld(WithThought):
    """`reasoning` asks for think and action tags. A task is `TYPE/VARIATION`, and a copy of one `TYPE/VARIATION/N`."""

    instructions = _INSTRUCTIONS
    max_turns = 100
    context = 16384  # the expert's prompts reach 8,100 tokens in a genetics task
    isolated = True  # the simulator is slow, and can hang

    def __init__(self, reasoning: bool = True):
        require_packages("scienceworld", "scienceworld", "py4j")
        if not shutil.which("java"):
            raise NotInstalledError(
                "ScienceWorld needs Java, and there is no `java` on the PATH. "
                "Run `sudo apt-get install default-jre-headless` or `conda install -c conda-forge openjdk`."
            )
        self._reasoning = reasoning
        self._world: Any = None

    def splits(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {split: [] for split in _PER_TYPE}
        for kind, count in _VARIATIONS.items():
            quarter = count // 4  # the authors train on the first two, and test on the fourth with the remainder
            trained = {"train": range(2 * quarter), "seen": range(3 * quarter, count)}
            for split, variations in ({"unseen": range(count)} if kind in _UNSEEN else trained).items():
                order = random.Random(kind).sample(variations, len(variations))
                for place in range(_PER_TYPE[split]):  # small types are listed again, to be drawn as often as large
                    copy, index = divmod(place, len(order))
                    splits[split].append(f"{kind}/{order[index]}" + (f"/{copy}" if copy else ""))
        return splits

    @infrastructure("The simulator")
    def reset(self, task: str) -> str:
        self._task = _read(task)
        _USERS.add(id(self))
        self._leave()
        self._world = _simulator().load(*self._task)
        self._commands: list[str] = []
        self._score = 0.0
        ask = _ASK_REASONING if self._reasoning else _ASK_BARE
        goal, room = self._world.interface.getTaskDescription(), self._world.step("look around")[0]
        return f"{' '.join(goal.split())}\n{_tidy(room)}\n{ask}"

    @infrastructure("The simulator")
    def step(self, action: str) -> Step:
        # No command has other characters or is longer, and not all of them can be sent to Java.
        command = re.sub("[^ -~]", "?", " ".join(action.lower().split())[:_LONGEST_ACTION])
        if not command:  # the simulator would take it for the answer to an ambiguous request
            return Step("No known action matches that input.", valid=False, score=self._score)
        self._commands.append(command)
        text, score, over = self._world.step(command)
        self._score = score if score >= 0 else self._score  # a failure scores -1, but here keeps its credit
        return Step(
            _tidy(text),
            done=over or score < 0 or score >= 1,
            success=score >= 1,
            valid=not text.startswith(_REFUSALS),
            score=self._score,
        )

    def task_type(self, task: str) -> str:
        return _read(task)[0]

    def goal(self, task: str, opening: str) -> str:
        return opening.partition("\n")[0]

    @infrastructure("The simulator")
    def expert(self) -> str | None:
        path, turn = _gold_path(*self._task), len(self._commands)
        on_path = [command.lower() for command in path[:turn]] == self._commands
        return path[turn] if on_path and turn < len(path) else None

    def skills(self, task: str) -> str:
        topic = next(topic for topic in _TOPICS if self.task_type(task) in topic.variations)
        return "\n".join(f"- {skill}" for skill in (*_GENERAL_SKILLS, topic.skill))

    def close(self) -> None:
        self._leave()
        _USERS.discard(id(self))
        if not _USERS and _simulator.cache_info().currsize:
            _simulator().close()
            _simulator.cache_clear()

    def _leave(self) -> None:
        if self._world is not None:
            self._world.close()
            self._world = None


class _Simulator:
    """A JVM. It listens on loopback, asks for a token, and exits when the pipe from this process breaks."""

    def __init__(self) -> None:
        from py4j.java_gateway import GatewayParameters, JavaGateway, launch_gateway

        package = importlib.util.find_spec("scienceworld")
        assert package and package.origin
        jar = Path(package.origin).with_name("scienceworld.jar")
        try:
            port, token, self._process = launch_gateway(
                classpath=str(jar),
                javaopts=_JAVA_OPTIONS.split(),
                cwd=jar.parent,  # its table of object types is there; anywhere else it writes a new one
                die_on_exit=True,
                enable_auth=True,
                return_proc=True,
            )
        except ValueError:  # it printed no port
            raise UsageError(f"Java did not start. To see why, run: java {_JAVA_OPTIONS} -version") from None
        self._gateway = JavaGateway(gateway_parameters=GatewayParameters(port=port, auth_token=token.decode()))
        jvm = self._gateway.jvm
        io = jvm.java.io
        jvm.System.setOut(io.PrintStream(io.BufferedOutputStream(io.FileOutputStream(os.devnull))))  # it prints a lot
        self._loader = jvm.scienceworld.runtime.pythonapi.PythonInterface()
        self.counter, self._random = (self._global(name) for name in ("util.UniqueIdentifier", "scala.util.Random"))
        self._generator = self._random.getClass().getSuperclass().getDeclaredField("self")
        self._generator.setAccessible(True)
        self._new_generator = jvm.java.util.Random

        # Gold paths search the house on a tour. Upstream finds one by brute force, in an order drawn at random, and
        # keeps it for later tasks, so that a path depends on the tasks before it. Here the tour is fixed.
        rooms = _ROOMS.split(", ")
        for start in rooms:
            tour = self._gateway.new_array(jvm.String, len(rooms), 1)
            for stop, room in enumerate(sorted(rooms, key=start.__eq__)):
                tour[stop][0] = f"teleport to {room}"
            self._global("scienceworld.goldagent.PathFinder").precomputedExhaustivePaths().put(start, tour)

    def load(self, kind: str, variation: int) -> "_World":
        generator = self._new_generator()  # loading seeds it
        self.use(generator)
        if error := self._loader.load(kind, variation, "easy", False):
            raise RuntimeError(error)
        option = self._loader.agentInterface()
        world = _World(self, option.get(), generator)
        self.forget(option)
        return world

    def solve(self, kind: str, variation: int) -> list[str]:
        """The upstream gold path. Its solver works on the loader's latest world."""
        self.load(kind, variation).close()
        maker = self._loader.taskMaker()
        path = list(maker.createGoldActions(kind, variation, self._loader)._1())
        self.forget(maker)
        return path

    def forget(self, thing: Any) -> None:
        """Let Java free something large now. Python may take thousands of episodes to collect its proxy."""
        self._gateway.detach(thing)

    def use(self, generator: Any) -> None:
        self._generator.set(self._random, generator)

    def close(self) -> None:
        self._gateway.close()
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()

    def _global(self, name: str) -> Any:
        """The one instance of a Scala object."""
        return getattr(getattr(self._gateway.jvm, f"{name}$"), "MODULE$")


class _World:
    """One episode in the JVM, with its share of the globals."""

    def __init__(self, simulator: _Simulator, interface: Any, generator: Any):
        self._simulator, self.interface, self._generator = simulator, interface, generator
        self._objects = simulator.counter.count()

    def step(self, command: str) -> tuple[str, float, bool]:
        """The observation, the score, and whether the simulator has ended the episode."""
        from py4j.protocol import Py4JJavaError

        counter = self._simulator.counter
        self._simulator.use(self._generator)
        getattr(counter, "count_$eq")(self._objects)
        try:
            answer = self.interface.step(command)
        except Py4JJavaError:  # the command provoked it. The simulator ends an episode so for the errors it catches
            return "ERROR: The simulator cannot carry that out.", -1, True
        self._objects = counter.count()
        return answer._1(), answer._2(), answer._3()

    def close(self) -> None:
        self._simulator.forget(self.interface)


_simulator = cache(_Simulator)
_USERS: set[int] = set()  # the instances that use the JVM. The last one to close ends it


@cache
def _gold_path(kind: str, variation: int) -> list[str]:
    path = _simulator().solve(kind, variation)
    return path if len(path) <= ScienceWorld.max_turns else _shorten(path)


def _shorten(path: list[str]) -> list[str]:
    """Pass the same time in fewer turns. Long paths stare at a plane, or water pots that water themselves."""
    idle = r"wait1|look at inclined plane .*|(de)?activate sink|move jug to sink|pour jug into flower pot \d+"
    short = []
    for is_idle, group in groupby(path, lambda command: bool(re.fullmatch(idle, command))):
        commands = list(group)
        looks = commands[-1:] if commands[-1].startswith("look") else []  # the last look shows the result
        ticks = len(commands) + commands.count("wait1") - len(looks)  # `wait1` takes 2 ticks, and `wait` 11
        waits = ["wait"] * (ticks // 11) + ["wait1"] * ((ticks % 11 + 1) // 2)
        short += waits + looks if is_idle and ticks >= 11 else commands
    return short


def _read(task: str) -> tuple[str, int]:
    match = re.fullmatch(r"([^/]+)/([0-9]{1,4})(/[0-9]+)?", task)
    if not match or int(match[2]) >= _VARIATIONS.get(match[1], 0):
        raise UsageError(f"No ScienceWorld task '{task}'. A task is a type and one of its variations, such as boil/0.")
    return match[1], int(match[2])


def _tidy(text: str) -> str:
    text = "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip()) or "Nothing happens."
    return text if len(text) <= _LONGEST_OBSERVATION else f"{text[:_LONGEST_OBSERVATION]} [cut]"
