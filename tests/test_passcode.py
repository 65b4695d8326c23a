import pytest
from support import ROOT

from envs import UsageError, make, provides
from envs.check import check
from envs.passcode import Passcode

GUESS = str(ROOT / "docs" / "guess.py")


@pytest.mark.parametrize("inner", [{"env": "chores", "env_args": {"world": 3}}, {"env": GUESS}])
def test_it_passes_the_check_around_any_environment(inner):
    assert check("passcode", inner, 5)
    assert provides(make("passcode", inner), "skills") == (inner["env"] == "chores")


def test_finishing_only_reveals_the_key():
    env = Passcode(GUESS)
    key = env.key("7")
    assert key not in env.instructions + env.reset("7") + env.step("50").observation
    found = env.step("7")
    assert key in found.observation and not (found.done or found.success)
    assert not env.step("7").valid
    assert env.step(env.parse(f"<action>Passcode: {key}.</action>")).success


def test_only_one_submitted_key_is_scored():
    env = Passcode(GUESS)
    env.reset("7")
    assert env.step(f"passcode {env.key('7')}").success  # the task itself goes unchecked
    for wrong in (env.key("7", decoy=True), env.key("8"), Passcode(GUESS, salt="x").key("7"), f"1 {env.key('7')}", ""):
        env.reset("7")
        env.step("7")
        step = env.step(f"passcode {wrong}")
        assert step.done and not step.success


def test_keys_are_eight_symbols_and_differ_by_task():
    env = Passcode()
    keys = {env.key(task) for task in env.splits()["train"]}
    assert len(keys) == 72 and {len(key) for key in keys} == {8}
    with pytest.raises(UsageError, match="as a JSON object"):
        make("passcode", {"env_args": 3})
