"""What test_ranks.py runs on one rank and on two. Each scenario returns what must not depend on their number."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from roles import EVOLVES, meaningful_replies
from support import HINTS, RESCUES, SMALL, lines, recorded_gradients

import gats
import opd_evolver
import ovcsd
import pi_selection
from baselines import opd, sdar
from common import ranks
from common.episodes import Episode, Turn
from common.logits import token_kl
from common.policy import Policy, Student
from common.rollouts import Player
from common.settings import Settings


def every_loss(student, teacher, lengths, **changes):
    """One step on episodes of one reply each. A single episode leaves the second rank with nothing, and a reply of
    ten tokens is skipped."""
    cfg = Settings(student, **changes)
    ours, theirs = Student(cfg), Policy(teacher, cfg)
    episodes = [Episode("", turns=[Turn([1, 2, 3], list(range(n, 2 * n)), [-1.0] * n)]) for n in lengths]
    teacher_logprobs = theirs.score(episodes)
    advantages = {turn: len(turn.reply) - 10.0 for turn in teacher_logprobs}
    with recorded_gradients() as steps:
        for minibatch in ours.minibatches(episodes, advantages):
            for batch in minibatch:
                prediction = ours.predict(batch)
                new, old = ours.new_and_old_logprobs(batch, prediction)
                advantage, log_ratio = batch.per_token(advantages), batch.per_token(teacher_logprobs) - old
                ratio = (new - old).exp()
                loss = gats.grpo_loss(ratio, advantage, 0.2) + 0.5 * gats.opd_loss(ratio, log_ratio)
                ours.backward(batch.episode_mean(loss), retain_graph=True)
                ours.backward(batch.token_mean(token_kl(theirs.predict(batch), prediction, "forward", 8)))
            assert len({type(weight) for weight in theirs.model.parameters()}) == 1  # a teacher keeps nothing gathered
            ours.step()
    return steps[0], ours.take_metrics()


def whole_run(student, teacher, out, **changes):
    cfg = gats.Config(**SMALL | changes, student=student, teacher=teacher, teacher_score=1.0, out=str(out))
    with recorded_gradients() as steps:
        gats.train(cfg)
    return steps, lines(out / "metrics.jsonl"), lines(out / "evaluations.jsonl")


def plain_distillation(student, teacher, out, **changes):
    with recorded_gradients() as steps:
        opd.train(opd.Config(**SMALL | changes | {"lr": 1e-6}, student=student, teacher=teacher, out=str(out)))
    return steps, lines(out / "metrics.jsonl"), lines(out / "evaluations.jsonl")


def run_with_skills(method, speller, out, **changes):
    with recorded_gradients() as steps:
        method.train(method.Config(**RESCUES | changes, student=speller, out=str(out)))
    return steps, lines(out / "metrics.jsonl"), lines(out / "evaluations.jsonl")


def run_with_hints(student, out, **changes):
    """Every stage, with the student as its own writer."""
    stages = {"pi": "action,summary", "pool": "mixed", "pool_rollouts": 4, "pool_size": 1, "train_tasks": 3}
    stages |= {"select": "shift", "answer_tokens": 4, "grpo_weight": 0.5, "student": student, "out": str(out)}
    ask = Player.ask

    def ask_and_call_it_whole(*arguments):  # a random model does not stop by itself
        dialogues = ask(*arguments)
        for dialogue in dialogues:
            dialogue.turns[0].cut_off = False
        return dialogues

    with recorded_gradients() as steps, patch.object(Player, "ask", ask_and_call_it_whole):
        pi_selection.train(pi_selection.Config(**HINTS | stages | changes))
    return steps, lines(out / "metrics.jsonl"), lines(out / "evaluations.jsonl"), lines(out / "scores.jsonl")


def run_with_memory(student, out, **changes):
    with recorded_gradients() as steps, meaningful_replies():
        opd_evolver.train(opd_evolver.Config(**EVOLVES | changes, student=student, out=str(out)))
    return steps, lines(out / "metrics.jsonl"), lines(out / "evaluations.jsonl"), lines(out / "memory.jsonl")


def scenarios(student, teacher, speller, folder, micro_batch_tokens):
    size = {"micro_batch_tokens": micro_batch_tokens}
    evaluation = {"eval_tasks": 7, "eval_temperature": 0.0, "parallel_episodes": 2 if ranks.SIZE > 1 else 7}
    results = {
        "uneven": every_loss(student, teacher, [1, 3, 20, 50], **size),
        "five rows and one": every_loss(student, teacher, [1, 2, 3, 4, 5, 60], **size),
        "an idle rank": every_loss(student, teacher, [20], **size),
        "a skipped turn": every_loss(student, teacher, [10, 3, 20], **size),
        "rows": every_loss(student, teacher, [1, 3, 20, 50], packing="rows", **size),
        "tied head": every_loss(teacher, student, [20], **size),
        "lora": every_loss(student, teacher, [1, 3, 20, 50], lora_rank=2, **size),
        "bf16": every_loss(student, teacher, [1, 3, 20, 50], precision="bf16", **size),
        "bf16 lora": every_loss(student, teacher, [1, 3, 20, 50], precision="bf16", lora_rank=2, **size),
    }
    with patch("common.placement.REPLICATE_UP_TO", 0):
        results["sharded teacher"] = every_loss(student, teacher, [20], **size)
        results["opd"] = plain_distillation(student, teacher, folder / "opd", **size, **evaluation)
        as_at_7b = {"precision": "bf16", "lora_rank": 2, "reference_weight": 1.0, **size}
        frozen = {"teacher": "frozen", "stream_tasks": 12, "updates": 1, "precision": "bf16", "lora_rank": 2, **size}
        results["evolver in bf16"] = run_with_memory(student, folder / "evolver-bf16", **frozen)
        results["ovcsd in bf16"] = run_with_skills(ovcsd, speller, folder / "bf16", **as_at_7b)
    results["run"] = whole_run(student, teacher, folder / "run", lr=1e-6, **size, **evaluation)
    for method in (ovcsd, sdar):
        name, changes = method.__name__, {"lr": 1e-6, "minibatch_turns": 70, **size, **evaluation}
        results[name] = run_with_skills(method, speller, folder / name, **changes)
    results["one search"] = run_with_skills(
        ovcsd, speller, folder / "one", lr=1e-6, tasks_per_update=1, updates=5, **size
    )
    *results["hints"], results["scores"] = run_with_hints(student, folder / "hints", lr=1e-6, **size, **evaluation)
    two_rounds = {"rounds": 2, "stream_tasks": 12, "minibatch_turns": 6, "lr": 1e-6, **size, **evaluation}
    *results["evolver"], results["memory"] = run_with_memory(student, folder / "evolver", **two_rounds)
    return results


if __name__ == "__main__":
    student, teacher, speller, folder = *sys.argv[1:4], Path(sys.argv[4])
    ranks.start()
    ranks.stop = lambda: None  # one process group serves all the runs
    results = scenarios(student, teacher, speller, folder, micro_batch_tokens=1)
    whole_run(student, teacher, folder / "straight", updates=3)
    for updates in (1, 3):
        whole_run(student, teacher, folder / "resumed", updates=updates)
    for name, updates in [("straight", 2), ("resumed", 1), ("resumed", 2)]:
        run_with_skills(ovcsd, speller, folder / f"ovcsd-{name}", updates=updates, skill_check_tasks=2)
        run_with_hints(student, folder / f"hints-{name}", updates=updates)
    torch.save(results, folder / f"rank{ranks.RANK}.pt")
    torch.distributed.destroy_process_group()
