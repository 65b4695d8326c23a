import random
from math import prod

import pytest

from envs import UsageError, make
from envs.chores import JOBS, MACHINES, PLACES, THINGS

COMMANDS = [f"{job} it in the {machine}" for job in JOBS for machine in MACHINES]
COMMANDS += [
    f"{v} the {t} {p} the {place}" for v, p in (("take", "from"), ("put", "in")) for t in THINGS for place in PLACES
]


def solution(env, task):
    env.reset(task)
    commands = [env.expert()]
    while not env.step(commands[-1]).done:
        commands.append(env.expert())
    return commands


def test_the_splits_share_no_task_and_each_test_fact_is_needed_in_training():
    env = make("chores")
    train, test = env.splits().values()
    assert (len(train), len(test), len({env.reset(task) for task in train + test})) == (72, 24, 96)
    for tasks in (train, test):
        lengths = {(env.task_type(task), len(solution(env, task))) for task in tasks}
        assert lengths == {("tidy", 2), ("one_job", 3), ("two_jobs", 4)}
    assert {c for task in test for c in solution(env, task)} <= {c for task in train for c in solution(env, task)}


@pytest.mark.parametrize("world", range(5))
def test_the_skills_are_true_and_the_world_never_states_a_fact(world):
    env = make("chores", {"world": world, "mistakes": 10_000})
    for task in env.splits()["test"]:
        needed, said = solution(env, task), {env.reset(task)}
        for right in needed:
            said |= {env.step(command).observation for command in [*(set(COMMANDS) - {right}), right]}
        assert len(said) >= 6 and not any(name in " ".join(said) for name in PLACES + MACHINES)
        env.reset(task)
        advice = [sentence.strip().removeprefix("You can ") for sentence in env.skills(task).split(".")[:-1]]
        assert [env.step(command).success for command in advice] == [False] * (len(advice) - 1) + [True]


def test_facts_belong_to_the_world_and_not_to_the_task():
    facts = [
        {c for task in env.splits()["train"] for c in solution(env, task)}
        for env in (make("chores", {"world": w}) for w in range(10))
    ]
    assert {len(known) for known in facts} == {12 + 4 + 12} and len(set(map(frozenset, facts))) == 10


@pytest.mark.parametrize("mistakes", [0, 1, 3])
def test_an_episode_succeeds_exactly_if_it_has_few_enough_mistakes(mistakes):
    env, draw, outcomes = make("chores", {"world": 7, "mistakes": mistakes}), random.Random(0), set()
    for task in env.splits()["train"] * 5:
        needed, marked = solution(env, task), []
        env.reset(task)
        for _ in range(env.max_turns):
            command = draw.choice([needed[0], needed[0], draw.choice([*COMMANDS, "hello"])])
            step = env.step(command)
            assert step.mistake == (command != needed[0]) and step.valid == (command != "hello")
            marked.append(step.mistake)
            needed = needed[not step.mistake :]
            if step.done:
                break
        assert step.done and step.success == (sum(marked) <= mistakes) == (not needed)
        outcomes.add(step.success)
    assert outcomes == {False, True}


@pytest.mark.parametrize(("task", "choices"), [("cup", [12, 12]), ("wash cup", [12, 4, 12])])
def test_a_search_without_hints_succeeds_as_rarely_as_counting_says(task, choices):
    successes = 0
    for world in range(10_000):
        env, draw = make("chores", {"world": world}), random.Random(world)
        env.reset(task)
        step = None
        while not (step and step.done):
            start, _, where = env.expert().rpartition(" the ")
            options = PLACES if where in PLACES else MACHINES
            for option in draw.sample(options, len(options)):
                if not (step := env.step(f"{start} the {option}")).mistake or step.done:
                    break
        successes += step.success
    ways = len(choices) + 1  # no mistake, or one in any of the searches
    assert successes / 10_000 == pytest.approx(ways / prod(choices), rel=0.3)


def test_commands_may_be_typed_as_a_person_would():
    env = make("chores")
    take, wash, put = solution(env, "wash cup")
    env.reset("wash cup")
    typed = [f"  {take.upper()}.\r\n", wash.replace(" it ", " the cup "), put.replace("the cup in the", "it into")]
    assert [env.step(command).mistake for command in typed] == [False] * 3


@pytest.mark.parametrize("arguments", [{"world": "3"}, {"world": 1.5}, {"world": True}, {"mistakes": -1}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(UsageError, match="whole number"):
        make("chores", arguments)
