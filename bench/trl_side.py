"""TRL's side of `make bench`. It runs in an environment of its own."""

import json
import os
import sys
import tempfile
from typing import Any

import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

from bench import cases
from envs.pool import Pool

_CLOCK = cases.Clock()


class _Timer(TrainerCallback):
    def __init__(self, trainer: Any, rows_an_episode: int) -> None:
        self._trainer, self._rows_an_episode = trainer, rows_an_episode
        sample = trainer._generate_and_score_completions

        def sample_and_keep(*arguments: Any) -> Any:
            self._batch = sample(*arguments)
            return self._batch

        trainer._generate_and_score_completions = sample_and_keep
        _CLOCK.watch(trainer, "_generate_and_score_completions", "rollouts")

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        _CLOCK.watch(self._trainer.optimizer, "step", "optimiser")
        for teacher in getattr(self._trainer, "teacher_models", {}).values():
            _CLOCK.watch(teacher.base_model, "forward", "teacher")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        _CLOCK.start()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        _CLOCK.stop(self._work)

    def _work(self) -> dict[str, Any]:
        batch = self._batch
        prompts = [
            ids[mask.bool()].tolist() for ids, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
        ]
        return {
            "first_prompts": sorted(prompts[:: self._rows_an_episode]),
            "reply_tokens": int((batch["completion_mask"] * batch.get("tool_mask", 1)).sum()),
            "version": trl.__version__,
        }


def _roll_out(tasks: list[str], trainer: Any, pool: Pool, job: cases.Job) -> dict[str, Any]:
    """TRL's `rollout_func`. Like its own loop for tools, it samples each turn with `_generate_single_turn`.

    That loop needs a model and a template that can call tools, which SmolLM2-135M is not. A growing chat is one row,
    with its observations masked. Under a history window every turn is a row.
    """
    case, tokenizer = cases.CASES[job.case], trainer.processing_class
    tasks = tasks if case.history == "all" else tasks[:: case.turns]
    for reset in [pool.call(slot, "reset", task) for slot, task in enumerate(tasks)]:
        reset.result()

    def first_prompt(text: str) -> list[int]:
        return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]

    def prompt(task: str, turns: list[tuple[list[int], list[int], str]]) -> list[int]:
        dropped = 0 if case.history == "all" else max(len(turns) - case.history, 0)
        summary = f"\n\nTurns since then, not shown: {dropped}. They led to this:\n" if dropped else ""
        ids = first_prompt(job.openings[task] + summary + (turns[dropped - 1][2] if dropped else ""))
        for _, reply, observation in turns[dropped:]:
            end = "" if reply[-1] == tokenizer.eos_token_id else tokenizer.eos_token
            ids += reply + tokenizer.encode(
                f"{end}\n<|im_start|>user\n{observation}<|im_end|>\n<|im_start|>assistant\n"
            )
        return ids

    episodes: list[list[tuple[list[int], list[int], str]]] = [[] for _ in tasks]  # prompt, reply, observation
    for _ in range(case.turns):
        prompts = [prompt(task, turns) for task, turns in zip(tasks, episodes, strict=True)]
        replies = trainer._generate_single_turn(prompts, None, {}, num_generations=1)[0]
        actions = map(pool.env.parse, tokenizer.batch_decode(replies, skip_special_tokens=True))
        steps = [pool.call(slot, "step", action) for slot, action in enumerate(actions)]
        for turns, ids, reply, step in zip(episodes, prompts, replies, steps, strict=True):
            turns.append((ids, reply, step.result().observation))

    rows: dict[str, Any] = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "member": []}
    for member, turns in enumerate(episodes):
        for row in [turns] if case.history == "all" else [[turn] for turn in turns]:
            start, tokens = len(row[0][0]), row[-1][0] + row[-1][1]
            sampled = {len(ids) + i for ids, reply, _ in row for i in range(len(reply))}
            rows["prompt_ids"].append(tokens[:start])
            rows["completion_ids"].append(tokens[start:])
            rows["env_mask"].append([int(i in sampled) for i in range(start, len(tokens))])
            rows["member"].append(member)
    return rows | {"logprobs": None}


def _rewards(completions: list[Any], member: list[int] | None = None, **_: Any) -> list[float]:
    return [float(cases.reward(number)) for number in member or range(len(completions))]


def _main(job: cases.Job, out: str) -> None:
    case, tasks = cases.CASES[job.case], [task for update in job.tasks for task in update]
    rows_a_task = case.group_size * (1 if case.history == "all" else case.turns)
    settings = {
        "output_dir": out,
        "use_cpu": True,
        "bf16": job.precision == "bf16",
        "model_init_kwargs": {"dtype": "float32"},  # the master weights, as on our side
        "learning_rate": cases.LR,
        "max_steps": len(job.tasks),
        "max_completion_length": case.new_tokens,
        "generation_kwargs": None if case.may_stop else {"min_new_tokens": case.new_tokens},
        "gradient_accumulation_steps": case.tasks * rows_a_task // job.settings["per_device_train_batch_size"],
        "shuffle_dataset": False,
        "save_strategy": "no",
        "report_to": "none",
    } | job.settings
    chats = [[{"role": "user", "content": job.openings[task]}] for task in tasks]
    shared = {"model": cases.STUDENT, "processing_class": AutoTokenizer.from_pretrained(cases.STUDENT)}
    pool = Pool("alfworld", cases.ENV_ARGS, min(os.cpu_count() or 1, 8))  # its workers start when they are first used
    if case.distill:
        teacher = {"dtype": "bfloat16" if job.precision == "bf16" else "float32"}
        trainer = trl.DistillationTrainer(
            **shared,
            teacher_model=cases.TEACHER,
            args=trl.DistillationConfig(**settings, beta=1.0, teacher_model_init_kwargs=teacher),
            train_dataset=Dataset.from_dict({"prompt": [chat for chat in chats for _ in range(rows_a_task)]}),
        )
    else:
        trainer = trl.GRPOTrainer(
            **shared,
            reward_funcs=_rewards,
            rollout_func=(lambda tasks, trainer: _roll_out(tasks, trainer, pool, job)) if case.turns > 1 else None,
            args=trl.GRPOConfig(**settings, num_generations=rows_a_task, loss_type="grpo", beta=0.0),
            train_dataset=Dataset.from_dict({"prompt": tasks if case.turns > 1 else chats}),
        )
    trainer.add_callback(_Timer(trainer, rows_a_task // case.group_size))
    try:
        trainer.train()
    finally:
        pool.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _main(cases.Job(**json.loads(sys.stdin.readline())), folder)
