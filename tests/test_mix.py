import pytest
from support import PARITY, launch

from envs import UsageError, make, provides
from envs.chores import Chores

HOME, AWAY = ({"env": "chores", "env_args": {"world": world}} for world in (1, 2))


def test_each_task_runs_as_in_its_own_environment():
    mix = make("mix", {"train": [HOME, {"env": PARITY}], "test": AWAY | {"splits": ["train", "test"]}, "home": HOME})
    assert {split: len(tasks) for split, tasks in mix.splits().items()} == {"train": 82, "test": 96, "home": 24}
    for task, own in [("train.1:wash cup", Chores(1)), ("test.1:wash cup", Chores(2))]:
        initial = mix.reset(task)
        assert initial == f"{own.instructions}\n\n{own.reset('wash cup')}" and not mix.instructions
        assert mix.goal(task, initial) == own.reset("wash cup") and mix.skills(task) == own.skills("wash cup")
        assert [mix.step(command).success for command in own.solution("wash cup")] == [False, False, True]
    assert [mix.task_type(task) for task in ("train.1:cup", "test.1:cup")] == ["chores 1: tidy", "tidy"]


def test_a_part_keeps_its_turn_limit_and_shared_instructions_appear_once():
    mix = make("mix", {"train": [HOME, {"env": PARITY, "env_args": {"winnable": False}}]})
    mix.reset("train.2:train 0")
    assert mix.max_turns == 5 and [mix.step("a").done for _ in range(3)] == [False, False, True]
    alike = make("mix", {"train": HOME, "test": AWAY})
    assert alike.instructions == Chores.instructions and alike.reset("test.1:cup") == Chores().reset("cup")


def test_it_has_an_expert_only_if_every_part_has(tmp_path):
    methods = "".join(f"    def {name}(self, *_): ...\n" for name in ("splits", "reset", "step"))
    (path := tmp_path / "bare.py").write_text(f"from envs import Env\nclass Bare(Env):\n{methods}")
    assert provides(make("mix", {"train": HOME}), "expert")
    assert not provides(make("mix", {"train": [HOME, {"env": str(path)}]}), "expert")


@pytest.mark.parametrize(
    "given",
    [{}, {"train": "chores"}, {"train": HOME | {"world": 1}}, {"a:b": HOME}, {"train": HOME | {"splits": ["x"]}}],
)
def test_a_bad_mixture_is_refused(given):
    with pytest.raises(UsageError, match="env_args"):
        make("mix", given).splits()


def test_it_passes_the_check_of_environments():
    launch(["-m", "envs.check", "mix", "--env_args", '{"train": [{"env": "chores"}], "test": {"env": "passcode"}}'])
