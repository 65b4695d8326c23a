import json
import math
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from roles import EVOLVES, meaningful_replies
from support import (
    PARITY,
    RESCUES,
    SMALL,
    VOCABULARY,
    lines,
    make_tokenizer,
    plain_model,
    recorded_gradients,
    relative_error,
    result,
)

import opd_evolver as evolver
from baselines import grpo, mem_evolve, reasoning_bank, skill0
from common.episodes import Turn
from common.privileged.embedding import embedder
from common.privileged.memory import Memory, Record, labels_in
from common.run import Run, parse
from common.sampling import TransformersSampler
from envs import UsageError
from lab.notes import auc
from opd_evolver import Config, Experience, Log

WORDS = embedder("words")
DECODE = make_tokenizer().decode
HINDSIGHT = ("In hindsight", "was solved:")


def task(name="t", group="g", success=True, retrieved=(), selected=(), written=(), steps=1, goal="cup"):
    found = [(id, 0.5) for id in retrieved]
    return Experience(name, group, goal, found, list(selected), [(f"act {name}", "seen")] * steps, success, [*written])


def memory_of(*records):
    memory = Memory(WORDS)
    for record in records:
        memory.add(record)
    return memory


def train(settings, **changes):
    with meaningful_replies():
        evolver.train(Config(**settings | changes))
    return Path((settings | changes)["out"])


@pytest.fixture
def evolves(student, tmp_path):
    return EVOLVES | {"student": student, "out": str(tmp_path / "run")}


def record_samples(patch):
    """The samples of every update, by role: the student's episode, the teacher's view of it, and the hindsight."""
    calls = []
    learn = evolver.learn

    def recording(cfg, student, teacher, samples):
        calls.append({role: [] for role in samples})
        for role, drawn in samples.items():
            for episode, hindsight in drawn:
                turns = list(teacher.view([episode], [hindsight]).values())
                calls[-1][role].append((episode, replace(episode, turns=turns), hindsight))
        return learn(cfg, student, teacher, samples)

    patch.setattr(evolver, "learn", recording)
    return calls


@pytest.fixture
def learned(monkeypatch):
    return record_samples(monkeypatch)


@pytest.fixture
def prompts(monkeypatch):
    """Every prompt that is sampled from, as text."""
    seen = []
    submit = TransformersSampler.submit
    monkeypatch.setattr(TransformersSampler, "submit", lambda *given: seen.append(DECODE(given[2])) or submit(*given))
    return seen


# The equations


def test_worked_values():
    log = ["A 1 abcd acd", "A 1 abc a", "A 0 abc b", "B 1 abc ac", "B 0 abcd bd", "B 0 ac -"]
    tasks = []
    for line in log:
        group, reward, retrieved, selected = line.split()
        tasks.append(task("", group, reward == "1", retrieved, selected.strip("-")))
    tier = {"a": "skill", "b": "tip", "c": "tool", "d": "trajectory"}.get
    assert evolver.attribution(tasks, tier) == approx({"a": 0.5, "b": -0.281766, "c": 0.253590, "d": 0}, abs=1e-6)
    by_use = {"a": 0.5, "b": 0.8 * 0.422650, "c": 1.2 * 0.422650, "d": 0.9 * 0.422650}
    assert evolver.attribution(tasks, tier, by_outcome=False) == approx(by_use, abs=1e-6)


def test_worked_losses():
    teacher = torch.tensor([[2.0, 1, 0], [0, 0, 3]], dtype=torch.float64).log_softmax(1)
    logits = torch.tensor([[0, 0.5, 1], [1, 0, 1]], dtype=torch.float64, requires_grad=True)
    student = logits.log_softmax(1)
    kl = evolver.forward_kl(teacher, student)
    assert [*kl.tolist(), kl.mean().item()] == approx([0.635479, 0.540679, 0.588079], abs=1e-6)
    assert torch.autograd.grad(kl[0], logits)[0][0].tolist() == approx([-0.478917, 0.062467, 0.416450], abs=1e-6)
    jsd = [evolver.capped_jsd(teacher, student, cap)[0].item() for cap in (0.05, 1)]
    assert jsd == approx([0.101771, 0.153381], abs=1e-6)


@pytest.mark.parametrize("also_the_student", [False, True])
def test_the_losses_and_their_gradients_are_finite_where_the_teacher_rules_a_token_out(also_the_student):
    teacher = torch.tensor([[0.5, 0.5, 0]]).log()
    student = torch.tensor([[0.25, 0.75, 0] if also_the_student else [0.25, 0.25, 0.5]]).log().requires_grad_()
    kl, jsd = (math.log(4 / 3) / 2, 0.033822) if also_the_student else (math.log(2), 0.75 * math.log(4 / 3))
    for loss, expected in [(evolver.forward_kl(teacher, student), kl), (evolver.capped_jsd(teacher, student, 1), jsd)]:
        assert loss.item() == approx(expected, abs=1e-6) and torch.autograd.grad(loss, student)[0].isfinite().all()


def test_the_learning_rate_warms_up_and_falls_in_each_round_without_wasting_a_step():
    rates = [evolver.learning_rate(Config(lr=2.0, updates=198, rounds=2), update) for update in range(1, 199)]
    assert rates[:5] == approx([0.4, 0.8, 1.2, 1.6, 2]) and rates[4:99] == sorted(rates[4:99], reverse=True)
    assert rates[51] == approx(1, abs=0.02) and 0 < rates[98] < 0.01 and rates[99:] == rates[:99]
    assert evolver.learning_rate(Config(lr=2.0, updates=1), 1) == 2


def test_rounds_share_the_updates_as_stored_runs_did():
    places = [evolver.round_and_step(Config(updates=7, rounds=3), update) for update in range(1, 8)]
    assert places == [(1, 0, 3), (1, 1, 3), (1, 2, 3), (2, 0, 2), (2, 1, 2), (3, 0, 2), (3, 1, 2)]


def test_auc_is_the_share_of_pairs_in_order():
    draw = random.Random(0)
    true = [draw.randint(0, 9) for _ in range(30)]
    false = [draw.randint(0, 5) for _ in range(30)]
    assert auc(true, false) == approx(sum((t > f) + (t == f) / 2 for t in true for f in false) / 900)


# The roles


def test_the_writers_reply():
    reply = json.dumps({"tip": [{"key": k, "body": "b"} for k in "wxyz"], "tool": "t", "keep_trajectory": True})
    records, parsed = evolver.records_in(reply, task(success=False, steps=2))
    assert parsed and [(r.tier, str(r)) for r in records] == [
        *(("tip", f"{key}: b") for key in "wxy"),
        ("tool", "t"),
        ("trajectory", "cup; w; x; y: failed by act t; act t"),
    ]
    assert [record.tier for record in evolver.records_in('{"Tips": ["k"], "tool": "none"}', task())[0]] == ["tip"]
    assert evolver.records_in('{"tip": []}', task()) == ([], True)
    assert evolver.records_in("no JSON", task(success=False)) == ([], False)
    assert [record.tier for record in evolver.records_in("no JSON", task())[0]] == ["trajectory"]


def test_the_maintainers_operations():
    memory = memory_of(
        *(Record(tier, key, "b", n_selected=2) for tier, key in [("tip", "cup"), ("tip", "egg"), ("tool", "x")])
    )

    def operate(**given):
        return evolver.operate(memory, json.dumps(given))

    merge = {"op": "merge", "key": "both", "body": "new"}
    for wrong in [{**merge, "ids": ids} for ids in ([1, 3], [1, 1], [1, 7], [1], 1)] + [{"op": "delete", "id": 7}]:
        assert operate(**wrong)[0].startswith("Error") and not operate(**wrong)[1] and list(memory.records) == [1, 2, 3]
    assert operate(op="merge", ids=[1, 2])[0].startswith("Error") and not operate(op="run", id=1)[1]
    assert operate(op="lookup", query="the egg")[0].splitlines()[1] == "2 tip: egg: b"
    assert operate(**merge, ids=[1, "2"]) == ("They are now record 4.", True)
    assert (memory[4].tier, str(memory[4]), memory[4].n_selected) == ("tip", "both: new", 0)
    assert operate(op="DELETE", id=3)[1] and (list(memory.records), list(memory.archive)) == ([4], [1, 2, 3])
    assert operate(op="done") == ("", True)


@pytest.mark.parametrize(
    ("before", "reminded"), [("", False), ("<think>Hm.</think>\n", False), ("I will look up {key: cup} now. ", True)]
)
def test_a_maintainer_that_writes_more_than_json_is_reminded(before, reminded):
    def talk(dialogues, *_):
        dialogues[0].turns.append(Turn([], [], [], before + '{"op": "lookup", "query": "cup"}'))

    memory, player = memory_of(Record("tip", "cup")), SimpleNamespace(talk=talk)
    (dialogue,) = evolver.maintain(Config(maintenance_turns=1), player, [memory], ["prompt"], "", 1)
    assert dialogue.turns[0].valid and dialogue.turns[0].observation.count("as JSON alone") == reminded


def test_any_reply_at_all_is_survived():
    draw = random.Random(0)
    memory = memory_of(*[Record("tip", "cup")] * 300)
    keys = ["use", "tip", "tool", "keep_trajectory", "op", "query", "id", "ids", "key", "body", "advice"]

    def anything(depth):
        if depth and draw.random() < 0.5:
            parts = [anything(depth - 1) for _ in range(draw.randint(0, 3))]
            return parts if draw.random() < 0.6 else dict(zip(draw.sample(keys, 3), parts, strict=False))
        return draw.choice([None, True, 1.5, -1, 10**30, draw.randint(1, 300), "", "²", "\ud800", "tip1"])

    for _ in range(2000):
        given = {key: anything(3) for key in draw.sample(keys, 8)} | {
            "op": draw.choice(["merge", "delete", "lookup", 1])
        }
        reply = json.dumps(given)
        texts = [*(labels_in(given.get("use")) or []), *map(str, evolver.records_in(reply, task())[0])]
        texts += [evolver.operate(memory, reply)[0], (mem_evolve.advice_in(reply, []) or ["", ""])[1]]
        assert "".join(texts).encode()
    assert memory.archive


def test_which_decisions_are_kept():
    values = [0.01, -0.2, 0.005, *(n / 10 for n in range(1, 8))]  # ids 1 to 10
    memory = memory_of(*(Record("tip", "cup", f"<{value}>", value=value) for value in values))
    tasks = [task(f"w{id}", success=False, written=[id], goal="far") for id in range(1, 11)]
    tasks += [
        task("mean", success=False, written=[10, 2], goal="far"),
        task("weak", retrieved=[1, 2], goal="far", group="h"),
    ]
    tasks += [task("strong", "i", False, retrieved=[2, 3, 4], selected=[2, 3])]
    pools = evolver.decisions(Config(), memory, Log(tasks))
    names = {}
    for role, pool in pools.items():
        names[role] = [decision.subject.task for decision in pool]
    assert names == {"select": ["strong"], "execute": ["weak", "strong"], "write": ["w10", "w9", "w8"], "maintain": []}
    shown = [line.split("<")[1][:-1] for line in pools["execute"][1].hindsight.splitlines()[1:]]
    assert shown == ["0.005", "0.7", "0.6", "0.5", "0.4", "0.3", "0.2", "0.1", "0.01"]  # the selected one is spared
    many = [Record("tip", "k", id=id, value=1) for id in range(30)]
    assert evolver.execute_hindsight([], many, None).count("\n- ") == 20
    for without, role in [("selection", "select"), ("writing", "write")]:
        assert not evolver.decisions(Config(without=without), memory, Log(tasks))[role]


def test_the_solved_example_is_the_tasks_own_or_the_nearest_of_its_group():
    tasks = [task("a", steps=3), task("a", steps=2), task("a", success=False), task("b", goal="red egg")]
    tasks += [task("c", "h", goal="blue egg"), task("d", success=False, goal="blue egg"), task("e", "i", False)]
    assert evolver.solved_examples(Memory(WORDS), tasks) == {"a": tasks[1], "b": tasks[3], "c": tasks[4], "d": tasks[3]}


def test_the_maintainers_teacher_knows_values_use_and_redundancy_of_what_is_listed():
    keys = [("tip", "cup", -0.9), ("tip", "red cup", -0.5), ("tool", "red cup", 0), ("tip", "cup", 0.25)]
    memory = memory_of(*(Record(tier, key, n_selected=3, value=value) for tier, key, value in keys))
    assert evolver.maintain_hindsight(Config(listed_records=3), memory).splitlines()[1:] == [
        "2 hurt (-0.50), confidence 0.50, used 3 times",
        "3 showed no effect (+0.00), confidence 0.50, used 3 times",
        "4 helped (+0.25), confidence 0.50, used 3 times",
        "",
        "The most alike:",
        "2 and 4 (0.71)",
    ]


def test_without_selection_the_five_nearest_of_any_tier_are_used():
    memory = memory_of(*(Record("tip", " ".join(["cup g", *"abcdef"[:n]])) for n in range(7)))
    seen = task(retrieved=[7])
    assert evolver.select(Config(without="selection"), None, memory, [seen], "", 1) == []
    assert seen.selected == [1, 2, 3, 4, 5] and [id for id, _ in seen.retrieved] == [7, 1, 2, 3, 4, 5]


def test_the_control_takes_every_candidate_and_no_other_record():
    memory = memory_of(*(Record("tip", f"cup {n}") for n in range(9)))
    seen = task(retrieved=[9, 2, 3, 4, 5, 7])
    assert evolver.select(Config(select_all=True, updates=0), None, memory, [seen], "", 1) == []
    assert seen.selected == [9, 2, 3, 4, 5, 7]


# Whole runs


def naive_gradient(student, teacher, samples, loss):
    def probabilities(model, turn):
        logits = model(torch.tensor([turn.prompt + turn.reply])).logits[0, len(turn.prompt) - 1 : -1, :VOCABULARY]
        return (logits / EVOLVES["temperature"]).softmax(-1)

    total = 0
    for pairs in samples:
        for episode, with_hindsight, _ in pairs:
            q = torch.cat([probabilities(student, turn) for turn in episode.turns])
            p = torch.cat([probabilities(teacher, turn) for turn in with_hindsight.turns]).detach()
            jsd = ((p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()) / 2).clamp(max=0.05)
            total = total + (p * (p / q).log() if loss == "kl" else jsd).sum(1).mean() / len(pairs)
    return torch.cat([g.flatten() for g in torch.autograd.grad(total, list(student.parameters()))])


@pytest.fixture(scope="module")
def one_update(student, tmp_path_factory):
    drawn = {}
    sample = evolver.sample
    with pytest.MonkeyPatch.context() as patch, recorded_gradients() as steps:
        calls = record_samples(patch)
        patch.setattr(evolver, "sample", lambda *given: drawn.update({given[4]: given}) or sample(*given))
        run = train(EVOLVES, student=student, out=str(tmp_path_factory.mktemp("evolver")), updates=1)
    return run, calls[0], steps[0], drawn


@pytest.mark.parametrize("role", evolver.ROLES)
def test_hindsight_reaches_the_teacher_alone_and_yields_a_gradient(one_update, student, role):
    run, samples, gradient, drawn = one_update
    cfg, _, memory, _, _, decisions, _ = drawn[role]
    assert len(samples[role]) == EVOLVES["tasks_per_update"]
    for (episode, with_hindsight, _), (subject, hindsight) in zip(samples[role], decisions, strict=True):
        hindsight = hindsight or evolver.maintain_hindsight(cfg, memory.copy(subject.snapshot))
        for student_turn, teacher_turn in zip(episode.turns, with_hindsight.turns, strict=True):
            student_prompt = DECODE(student_turn.prompt)
            assert student_turn.reply == teacher_turn.reply and any(mark in hindsight for mark in HINDSIGHT)
            assert DECODE(teacher_turn.prompt) == student_prompt.replace("user\n", f"user\n{hindsight}\n\n", 1)
            assert not any(mark in student_prompt for mark in (*HINDSIGHT, "helped", "hurt", "(+0."))
            assert role != "execute" or "NOTE" not in student_prompt
    model = plain_model(student)
    others = naive_gradient(model, model, [samples[other] for other in samples if other != role], "kl")
    assert relative_error(gradient - others, naive_gradient(model, model, [samples[role]], "kl")) < 1e-3
    assert lines(run / "metrics.jsonl")[0][f"{role}_loss"] > 1e-3


@pytest.mark.parametrize(("teacher", "loss"), [("current", "kl"), ("frozen", "jsd")])
def test_a_later_update_has_the_gradient_of_the_papers_equations(evolves, one_update, learned, teacher, loss):
    with recorded_gradients() as steps:
        run = train(evolves, teacher=teacher, loss=loss, rounds=2, micro_batch_tokens=900)
    after_one = one_update[0] if loss == "kl" else train(evolves, updates=1, teacher=teacher, loss=loss, out=f"{run}1")
    model = plain_model(after_one / "model")
    frozen = plain_model(evolves["student"]) if teacher == "frozen" else model
    assert relative_error(steps[1], naive_gradient(model, frozen, learned[1].values(), loss)) < 1e-3
    assert max(line["logprob_gap"] for line in lines(run / "metrics.jsonl")) < 1e-4


def test_the_memory_file_agrees_with_the_log(one_update):
    run = one_update[0]
    log = json.loads((run / "checkpoint/round-1.json").read_text())["log"]
    records = {record["id"]: record for record in lines(run / "memory.jsonl") + lines(run / "archive.jsonl")}
    tasks = [Experience(**seen) for seen in log["tasks"]]
    values = evolver.attribution(tasks, lambda id: records[id]["tier"])
    assert (
        lines(run / "archive.jsonl") and any(values.values()) and [m["after"] for m in log["maintenance"]] == [12, 24]
    )
    for id, record in records.items():
        used = [seen.success for seen in tasks if id in seen.selected]
        assert (record["n_selected"], record["n_success"], record["value"]) == (len(used), sum(used), values.get(id, 0))
        writers = [seen.task for seen in tasks if id in seen.written]
        assert writers == ([] if record["key"] == "merged" else [record["source_task"]])
    for index, seen in enumerate(tasks):  # a batch of tasks sees only what earlier batches wrote
        earlier = set()
        for other in tasks[: index - index % EVOLVES["wave"]]:
            earlier.update(other.written)
        assert set(seen.selected) <= {id for id, _ in seen.retrieved} <= earlier


def test_a_model_that_writes_no_json_is_counted_and_still_trains(evolves, prompts):
    evolver.train(Config(**evolves | {"wave": 1, "stream_tasks": 12, "updates": 1}))
    run = Path(evolves["out"])
    (report,) = result(run)["rounds"]
    assert report["parse_rates"] | {"execute": 0} == dict.fromkeys(evolver.ROLES, 0) and report["write_unparsed"] == 12
    assert {record["tier"] for record in lines(run / "memory.jsonl")} == {"trajectory"}
    assert {prompt.count(": solved by") for prompt in prompts if evolver.NOTES in prompt} == {1}  # the fallback


def test_with_nothing_to_learn_from_a_run_still_ends(evolves):
    run = train(evolves, env_args={"winnable": False}, without="maintenance", stream_tasks=4)
    assert [line["optimizer_steps"] for line in lines(run / "metrics.jsonl")] == [0, 0]


def test_hindsight_that_does_not_fit_is_left_out_and_never_cut(evolves, one_update, learned, monkeypatch):
    def prompt_lengths(samples):
        """Of the teacher's last prompt in each sample."""
        lengths = []
        for of_role in samples.values():
            lengths += [len(hinted.turns[-1].prompt) for _, hinted, _ in of_role]
        return lengths

    longest = max(prompt_lengths(one_update[1]))
    monkeypatch.setattr("common.models.context_limit", lambda _: longest)
    run = train(evolves, updates=1, max_context=longest)
    too_long = sum(length >= longest for length in prompt_lengths(learned[0]))
    (line,) = lines(run / "metrics.jsonl")
    assert line["left_out"] == too_long > 0 and line["gradient_norm"] > 0


def test_evaluation_starts_empty_and_changes_no_training_memory(evolves, one_update, prompts, tmp_path):
    run = train(evolves, updates=1, eval_tasks=6, eval_samples=2)
    assert (run / "memory.jsonl").read_bytes() == (one_update[0] / "memory.jsonl").read_bytes()
    done = result(run)
    final = done["details"]["final"]["test"]
    assert len(final["along_stream"]) == 6 and final["write_replies"] == final["episodes"] == 12
    assert done["final"]["test"] == approx(sum(final["along_stream"]) / 6) and final["steps"] == final["env_steps"] / 12
    assert done["final_no_memory"] == {"test": final["no_memory"]["success"]}

    mine = tmp_path / "mine.jsonl"
    mine.write_text('{"tier": "tip", "key": "This is test or train", "body": "MINE"}')
    for name, from_memory in [("empty", False), ("full", True)]:
        prompts.clear()
        given = {"memory": str(mine), "eval_from_memory": from_memory, "eval_tasks": 6, "stream_tasks": 4}
        run = train(evolves, **given, updates=1, out=str(tmp_path / name))
        assert any("MINE" in p and "task:\nThis is train" in p for p in prompts)
        assert any("MINE" in p and "task:\nThis is test" in p for p in prompts) == from_memory
        assert not any(record["source_task"].startswith("test") for record in lines(run / "memory.jsonl"))


def test_by_default_every_task_of_a_stream_but_the_first_meets_a_memory(student, tmp_path, prompts, monkeypatch):
    reply = {"tip": ["test NOTE"], "lessons": ["test NOTE"], "strategic": ["test NOTE"], "use": ["tip1", "note1"]}
    monkeypatch.setattr("common.privileged.memory.object_in", lambda _: reply)
    given = SMALL | {"student": student, "updates": 0, "eval_tasks": 4, "max_turns": 1, "max_context": 4096}
    for method in (evolver, reasoning_bank, mem_evolve):
        batch = "eval_wave" if method is evolver else "wave"
        assert batch not in method.LAPTOP
        own = {name: method.LAPTOP[name] for name in ("embedder", "min_similarity") if name in method.LAPTOP}
        prompts.clear()
        done = method.train(method.Config(**given | own, out=str(tmp_path / method.__name__)))
        along = done["details"]["final"]["test"]["along_stream"]
        first_note = along.index(1) if method is mem_evolve else 0  # which writes only after a success
        with_notes = [prompt for prompt in prompts if "Say anything" in prompt and "test NOTE" in prompt]
        assert len(with_notes) == 3 - first_note > 0


def test_the_evaluation_agent_is_the_runs_own_with_its_trained_memory(evolves, prompts, tmp_path):
    settings = evolves | {"updates": 1, "stream_tasks": 8, "eval_tasks": 3, "eval_from_memory": True}
    settings |= {"min_similarity": -1}
    run = train(settings)
    own = prompts[-3:]
    mine = tmp_path / "mine.jsonl"
    mine.write_text('{"tier": "tip", "key": "MINE"}')

    def evaluate(run_folder, **changes):
        cfg = Config(**settings | {"student": str(run / "model"), "updates": 0, "out": None} | changes)
        prompts.clear()
        with meaningful_replies(), Run(replace(cfg, out=str(tmp_path / str(changes.keys())))) as again:
            agent = evolver.evaluation_agent(cfg, again.load_frozen(), run_folder)
            return again.evaluate_only(["test"], agent)["details"]["final"]["test"]

    assert evaluate(run) == result(run)["details"]["final"]["test"] and prompts[-3:] == own
    evaluate(None, memory=str(mine))
    assert any("MINE" in prompt for prompt in prompts)
    empty = evaluate(run, memory=str(mine), eval_from_memory=False)
    assert empty["select_replies"] < 3 and not any("MINE" in prompt for prompt in prompts)


@pytest.mark.parametrize(("where", "calls"), [("write", 9), ("learn", 2), ("learn", 4)])
@pytest.mark.slow
def test_an_interrupted_run_ends_with_the_same_weights_and_memory(evolves, monkeypatch, where, calls, tmp_path):
    settings = evolves | {"updates": 4, "rounds": 2, "save_every": 1, "tasks_per_update": 1, "maintenance_turns": 1}
    straight = tmp_path.parent / "straight evolver"
    if not straight.exists():
        train(settings, out=str(straight))
    count = Counter()
    real = getattr(evolver, where)

    def interrupt(*given):
        count.update(["calls"])
        if count["calls"] == calls:
            raise KeyboardInterrupt
        return real(*given)

    monkeypatch.setattr(evolver, where, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(settings)
    run = train(settings)
    assert count["calls"] == {"write": 12, "learn": 4}[where] + 1  # only the interrupted piece was done again
    for file in ("model/model.safetensors", "memory.jsonl", "archive.jsonl"):
        assert (run / file).read_bytes() == (straight / file).read_bytes()
    assert result(run) == result(straight)


@pytest.mark.parametrize("without", ["slow_loop", "attribution", "selection", "writing", "maintenance"])
def test_an_ablation_removes_its_part_and_no_other(evolves, without):
    run = train(evolves, without=without, updates=1)
    (report,) = result(run)["rounds"]
    values = [record["value"] for record in lines(run / "memory.jsonl")]
    unasked = {"selection": {"select"}, "maintenance": {"maintain"}}.get(without, set())
    assert set(report["parse_rates"]) == {*evolver.ROLES} - unasked
    assert without == "selection" or (min(values) >= 0) == (without == "attribution")
    trained = set()
    for line in lines(run / "metrics.jsonl"):
        trained |= {role for role in evolver.ROLES if line[f"{role}_loss"]}
    untrained = {"slow_loop": {*evolver.ROLES}, "writing": {"write"}}.get(without, unasked)
    assert not trained & untrained and (without == "selection" or trained | untrained == {*evolver.ROLES})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rounds": 3}, "at least one of the --updates"),
        ({"embedder": "no/such-model"}, "Cannot load the embedder|is not installed"),
        ({"memory": "missing.jsonl"}, "is not a file"),
        ({"memory": "any.jsonl", "updates": 0}, "--eval_from_memory"),
        ({"min_similarity": 30}, "from -1 to 1"),
        ({"select_all": True}, "needs --updates 0"),
    ],
)
def test_bad_settings_are_refused_before_any_work(evolves, changes, message):
    with pytest.raises(UsageError, match=message):
        train(evolves, **changes)
    assert not Path(evolves["out"]).exists()


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        (reasoning_bank, ["--lr=0.1"]),
        (mem_evolve, ["--temperature=0.5"]),
        (evolver, ["--without=slow_loop", "--loss=jsd"]),
        (evolver, ["--without=maintenance", "--maintenance_turns=2"]),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(method, flags):
    parse(method.Config, method.LAPTOP, flags[:-1])
    with pytest.raises(UsageError, match=f"{flags[-1].partition('=')[0]} would have no effect"):
        parse(method.Config, method.LAPTOP, flags)


def test_it_trains_in_a_mixture_and_is_evaluated_elsewhere(evolves):
    parts = {"train": [{"env": PARITY}, {"env": RESCUES["env"]}], "away": {"env": "chores", "env_args": {"world": 1}}}
    run = train(evolves, env="mix", env_args=parts, updates=1, eval_tasks=2, stream_tasks=12)
    groups = {seen["group"] for seen in json.loads((run / "checkpoint/round-1.json").read_text())["log"]["tasks"]}
    assert {group.split(":")[0] for group in groups} == {"parity 1", "lock 2"}
    assert list(result(run)["final"]) == list(result(run)["final_no_memory"]) == ["away"]


@pytest.mark.slow
def test_in_the_lab_memory_wins_and_the_slow_loop_teaches_the_selector_to_use_it(tmp_path, monkeypatch):
    shares = []
    ends = []
    select = evolver.select

    def watch(cfg, player, memory, tasks, key, temperature):
        dialogues = select(cfg, player, memory, tasks, key, temperature)
        if key.startswith("evaluation"):
            for task in tasks:
                shares.extend(id in task.selected for id, _ in task.retrieved)
            if key.endswith("/84"):
                ends.append(fmean(shares))
                shares.clear()
        return dialogues

    world = {"env": "chores", "env_args": {"world": 1, "mistakes": 6}}
    monkeypatch.setattr(evolver, "select", watch)
    parts = json.dumps(
        {"train": world, "test": world | {"env_args": {"world": 2, "mistakes": 6}, "splits": ["train", "test"]}}
    )
    short = ["--stream_tasks=336", "--updates=10", "--tasks_per_update=8", "--lr=3e-4"]
    short += ["--eval_samples=1", "--eval_wave=12"]
    evolver.train(parse(Config, evolver.LAPTOP, [*short, "--env=mix", f"--env_args={parts}", f"--out={tmp_path}"]))
    done = result(tmp_path)
    assert min(done["rounds"][0]["parse_rates"][role] for role in ("select", "execute", "write")) > 0.9
    assert done["rounds"][0]["success"] > 0.3 > done["before_no_memory"]["test"] and ends[1] > ends[0] + 0.08


# The baselines


def test_reasoning_bank_shows_the_three_nearest_of_all_earlier_lessons(student, tmp_path, prompts, monkeypatch):
    written = iter(range(100))

    def reply(_):
        number = next(written)
        return {"lessons": [{"key": "test" if number < 3 else "far", "body": f"L{number}"}]}

    monkeypatch.setattr("common.privileged.memory.object_in", reply)
    given = {"updates": 0, "eval_tasks": 7, "max_turns": 1, "max_context": 4096, "embedder": "words", "wave": 1}
    reasoning_bank.train(reasoning_bank.Config(**SMALL | given, student=student, out=str(tmp_path)))
    shown = []
    for prompt in prompts:
        if "Say anything" in prompt:
            shown.append([number for number in range(7) if f": L{number}" in prompt])
    assert shown == [[]] * 8 + [[0], [0, 1], *[[0, 1, 2]] * 4]  # the first seven are the evaluation with no memory


def test_mem_evolve_learns_from_successes_only_and_uses_what_it_picked(student, tmp_path, prompts, monkeypatch):
    reply = {"strategic": ["PLAN"], "use": ["note1"], "advice": "ADVICE"}
    monkeypatch.setattr("common.privileged.memory.object_in", lambda _: reply)
    given = {"updates": 0, "eval_tasks": 7, "max_context": 4096, "wave": 1}
    mem_evolve.train(mem_evolve.Config(**SMALL | given, student=student, out=str(tmp_path)))
    final = result(tmp_path)["details"]["final"]["test"]
    assert 0 < final["write_replies"] == sum(final["along_stream"]) < 7
    assert final["select_replies"] == 6 - final["along_stream"].index(1) > 0
    executed = [prompt for prompt in prompts if "Say anything" in prompt]
    assert any("ADVICE" in prompt for prompt in executed) and not any("PLAN" in prompt for prompt in executed)


@pytest.mark.parametrize(("method", "own"), [(reasoning_bank, {"embedder": "words"}), (mem_evolve, {})])
def test_a_baseline_is_evaluated_on_every_held_out_split(student, tmp_path, method, own):
    given = {"updates": 0, "eval_tasks": 1, "max_turns": 1, "max_context": 4096, "eval_env": "chores"}
    done = method.train(method.Config(**SMALL | given | own, student=student, out=str(tmp_path)))
    assert set(done["final"]) == set(done["final_no_memory"]) == {"test", "chores"}


def test_mem_evolve_prunes_a_full_list_by_success_rate():
    uses = [(4, 1), (0, 0), (2, 2), (3, 0)]
    memory = memory_of(
        *(Record("strategic", "k", n_selected=n, n_success=s) for n, s in uses), Record("operational", "k")
    )
    mem_evolve.prune(mem_evolve.Config(prune_at=5, prune_to=2), memory)
    assert len(memory.records) == 5
    mem_evolve.prune(mem_evolve.Config(prune_at=4, prune_to=2), memory)
    assert list(memory.records) == [2, 3, 5]


def test_skill0_withdraws_its_skills_in_thirds():
    assert [skill0.remaining("a\nb\nc", update, 300) for update in (100, 101, 200, 201)] == [
        "a\nb\nc",
        "a\nb",
        "a\nb",
        "",
    ]
    assert skill0.remaining("Do a. Do b.", 2, 3) == "Do a."


def test_skill0_is_grpo_but_for_the_skills_in_its_first_prompts(student, tmp_path, prompts, monkeypatch):
    settings = SMALL | {"student": student, "updates": 3, "max_turns": 3, "invalid_penalty": 0.1, "eval_tasks": 2}
    skill0.train(skill0.Config(**settings, skill_check_tasks=0, out=str(tmp_path / "skills")))
    with_skills = ["SECRET" in prompt for prompt in prompts if "This is train" in prompt]
    first, second, third = (line["env_steps"] for line in lines(tmp_path / "skills/metrics.jsonl"))
    assert with_skills == [True] * (first + second) + [False] * third
    assert sum("SECRET" in prompt for prompt in prompts) == sum(with_skills)
    monkeypatch.setattr(skill0, "remaining", lambda *_: "")
    for method in (skill0, grpo):
        method.train(method.Config(**settings, out=str(tmp_path / method.__name__)))
    assert len({(tmp_path / m.__name__ / "model/model.safetensors").read_bytes() for m in (skill0, grpo)}) == 1
