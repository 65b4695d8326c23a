"""The arena's games and protocol, its models and the script that makes them."""

import json
import os
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, lines

import gats
import opd_evolver
import ovcsd
import pi_selection
from common import model_names, models
from common.episodes import Episode, Turn
from common.run import configure, parse, resolve
from envs import UsageError, alfworld_rules
from lab import experiment, runner
from lab.arena import games, harm, judge, players, premises, pretrain
from lab.arena.dealing import Dealer
from lab.reproduce import reproduce

ALFWORLD_MODELS = ("tiny-alfworld", "tiny-alfworld-early", "tiny-alfworld-teacher")
ALFWORLD_MODELS += ("tiny-alfworld-reader", "tiny-alfworld-small")
PREMISES = experiment.read(ROOT / "lab" / "premises.yaml")
ARENA = experiment.read(ROOT / "lab" / "arena.yaml")
PUBLISHED = ROOT / "lab" / "results" / "arena"


def needs_games(test):
    missing = not Path(os.environ.get("ALFWORLD_DATA", ""), "json_2.1.1").expanduser().is_dir()
    return pytest.mark.alfworld(pytest.mark.skipif(missing, reason="needs ALFWORLD_DATA")(test))


def test_no_game_has_two_parts():
    parts = {part: games.ids(part) for part in ("train", "tuning", "held_out")}
    assert [len(ids) for ids in parts.values()] == [190, 64, 274] and len(set().union(*parts.values())) == 528
    assert {task.partition("/")[0] for task in parts["held_out"]} == {"valid_seen", "valid_unseen"}
    assert {task.partition("/")[0] for task in parts["train"] + parts["tuning"]} == {"train", "valid_train"}


def test_the_published_runs_tuned_on_other_tasks_and_seeds_and_took_enough_steps():
    records = lines(PUBLISHED / "runs.jsonl")
    scores = {run["setting"]: run["figures"]["train_success"] for run in records if run["arm"] == "teacher_score"}
    for run in records:
        if run["trial"] is not None:
            assert (run["n"] in ARENA.tuning.seeds) == run["tuning"]  # in chores, the seed is the world too
            assert ("--env_args.test tuning" in run["command"]) == (run["tuning"] and "games.py" in run["command"])
            assert run["tuning"] or run["optimizer_steps"] >= 100
        if run["arm"] in ("gats", "gated") and run["setting"] in scores:
            assert f"--teacher_score {scores[run['setting']]} " in run["command"]


def test_an_unknown_arm_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"no arm ppo\. It has teacher, small_teacher, "):
        reproduce("arena", tmp_path, arms=["ppo"])


def test_a_model_of_alfworld_brings_its_own_defaults_to_every_script():
    cfg = parse(gats.Config, gats.LAPTOP, ["--student", "Tiny-ALFWorld", "--env_args.engine", "upstream"])
    assert (cfg.env, cfg.teacher, cfg.teacher_updates) == ("alfworld", "tiny-alfworld-teacher", 0)
    assert cfg.env_args["engine"] == "upstream" and cfg.env_args["reasoning"] is False
    assert configure(gats, student="tiny-alfworld").env_args["engine"] == "python"
    assert configure(pi_selection, student="tiny-alfworld").kinds == ["action"]
    assert configure(opd_evolver, student="tiny-alfworld").teacher == "frozen"  # there it is no model
    assert configure(gats, student="tiny-alfworld", env=games.__file__).history == "all"
    assert configure(gats).env == "chores" and configure(pi_selection).kinds == ["action_obs"]


def test_the_tokenizer_drops_only_what_repeats_the_command():
    tokenizer = models.load_tokenizer(resolve("tiny-alfworld"))

    def read(text):
        return "|".join(tokenizer.decode([token]) for token in tokenizer.encode(text))

    seen = "You arrive at shelf 12. On the shelf 12, you see a mug 1, a pen 3, and a pencil 2."
    assert read(seen) == "you see| mug 1| pen 3| pencil 2"
    assert read("You open the safe 1. The safe 1 is open. In it, you see nothing.") == "you see nothing."
    assert read("take cup 2 from sinkbasin 1") == "take| cup 2| from| sinkbasin 1"
    other = "Take the  cupboard ,é漢🙂\r\n\t\x00 from drawer 999"
    assert tokenizer.decode(tokenizer.encode(other)) == other
    for name in ALFWORLD_MODELS:
        assert models.shared_vocabulary(resolve(name), resolve("tiny-alfworld"))


@needs_games
def test_dealt_games_are_open_at_first_and_the_players_differ_as_described():
    dealer, draw = Dealer([alfworld_rules.read(games.file_of(task)) for task in games.ids("train")]), random.Random(0)
    dealt, solved = Counter(), Counter()
    for _ in range(300):
        task_type, world = dealer.deal(draw)
        assert not alfworld_rules.Game(world).solved and world.goal.target in world.goal.sentence
        dealt[task_type] += 1
        for forgets in (False, True):
            game, exchanges = players.play(world, players.Habits(forgets=forgets), 0, draw)
            assert not any(exchange.slip for exchange in exchanges)  # every command was admissible
            solved[task_type, forgets] += game.solved
    assert len(dealt) == 6 and all(solved[kind, False] > 0.7 * dealt[kind] for kind in dealt)
    assert solved["heat", True] == solved["clean", True] == 0 and solved["pick", True] == solved["pick", False]


@needs_games
def test_pretraining_reads_only_training_games_and_makes_the_shipped_tokenizer(tmp_path, monkeypatch):
    read, real = set(), alfworld_rules.read
    monkeypatch.setattr(alfworld_rules, "read", lambda path: read.add(path.resolve()) or real(path))
    recipe = pretrain.RECIPES["tiny-alfworld-reader"]
    (stage,) = recipe.stages.values()
    pretrain.pretrain(recipe._replace(stages=dict.fromkeys(["first", "second"], stage._replace(steps=1))), tmp_path)
    assert read == {games.file_of(task).resolve() for task in games.ids("train")}
    for name in ("tokenizer.json", "chat_template.jinja"):
        shipped = Path(resolve("tiny-alfworld-reader"), name)
        assert (tmp_path / "second" / name).read_text() == shipped.read_text()
    assert len({model_names.fingerprint(folder) for folder in tmp_path.iterdir()}) == 2


@needs_games
def test_the_sparse_start_fails_often_and_gains_from_skills_hints_and_corrections(tmp_path, monkeypatch):
    monkeypatch.setattr(premises, "_SAMPLES", 1)
    monkeypatch.setattr(premises, "_TUNING_SAMPLES", 1)
    _, *flags = runner._words(PREMISES, experiment.Job("start", 1, "sparse"), ROOT / "lab", {})
    flags += ["--teacher", "tiny-alfworld-teacher", "--small_teacher", "null", "--tasks_per_update", "20"]
    found = premises.measure(parse(premises.Config, ovcsd.LAPTOP, [*flags, "--out", str(tmp_path)]))
    assert found["success"] < 0.25 and found["all_fail"] > 0.25 and found["rescued"] > 0.3
    assert found["utility"]["strong"] > found["utility"]["mismatched"] + 0.1 and found["correction"] > 0
    assert found["teacher"]["lead"] > 0.2 and (found["teacher"]["from_grpo"], found["teacher"]["size"]) == (0, 1)


def test_the_published_premises_used_no_held_out_game_or_world():
    for run in lines(ROOT / "lab" / "results" / "premises" / "runs.jsonl"):
        if "games.py" in run["command"]:
            assert "tuning" in run["command"] and "--eval_tasks 0" in run["command"]
        else:
            assert set(re.findall(r'"world": (\d+)', run["command"])) == {"0", "100"}


@needs_games
def test_the_judge_blames_blunders_before_wastes_and_never_the_careful_player():
    env, draw = games.ArenaGames(), random.Random(0)
    task = next(task for task in games.ids("train") if env.task_type(task) == "heat")
    world = alfworld_rules.read(games.file_of(task))

    def verdict(commands):
        rollout = pi_selection.Rollout(task, "", 0, False, env.reset(task), [])
        rollout.turns = [pi_selection.Move(command, env.step(command).observation) for command in commands]
        return pi_selection.judged_steps(judge.judge(pi_selection.request("judge", env, [rollout])), len(commands))

    careful = [exchange.command for exchange in players.play(world, players.Habits(), 0, draw)[1]]
    taken = next(step for step, command in enumerate(careful, 1) if command.startswith("take"))
    assert verdict(careful) is None
    assert verdict(["go to moon 1", *careful[: taken - 1]]) == [1]  # a waste
    assert verdict(["go to moon 1", *careful[:taken], "go to sinkbasin 1"]) == [taken + 2]  # valid, and a blunder


@needs_games
def test_take_rates_count_only_the_search():
    task = next(task for task in games.ids("train") if "-Apple-" in task)
    script = [("go", "you see a pineapple 1."), ("take", "Nothing happens."), ("go", "you see a apple 1.")]
    script += [("go", "you see a apple 2."), ("take", "You pick up"), ("go", "you see a apple 3."), ("take", "")]
    episode = Episode(task, turns=[Turn([], [], [], text, observation) for text, observation in script])
    assert (harm.take_rate([episode], True), harm.take_rate([episode], False)) == (0.5, 1)


@needs_games
def test_a_small_arena_tunes_on_the_tuning_games_and_reports_on_the_held_out_ones(tmp_path):
    small = ARENA.model_dump(include={"title", "every_run"})
    flags = ARENA.settings["sparse"].flags.replace("$here", str(ROOT / "lab")) + " --updates 1 --eval_tasks 4"
    small["settings"] = {"sparse": ARENA.settings["sparse"].model_dump() | {"flags": flags}}
    small["arms"] = {"ovcsd": {"run": ARENA.arms["ovcsd"].run, "trials": ARENA.arms["ovcsd"].trials[:1]}}
    (tmp_path / "small.yaml").write_text(json.dumps(small))
    *_, ours = lines(reproduce(str(tmp_path / "small.yaml"), tmp_path) / "runs.jsonl")
    assert 0 < ours["search_steps"] < ours["env_steps"]

    def success_by_task(name):
        return json.loads((tmp_path / name / "result.json").read_text())["details"]["final"]["test"]["success_by_task"]

    assert set(success_by_task("tuning-sparse-ovcsd-trial0-0")) < set(games.ids("tuning"))
    assert set(success_by_task("sparse-ovcsd-trial0-1")) < set(games.ids("held_out"))
