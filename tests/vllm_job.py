"""What test_vllm.py runs in processes of their own, since an engine changes its process for good: gats.py, watched.

Importing vLLM is slow, so the first argument lists the flags of several runs, as JSON. With a folder as the second,
it goes on to the shipped model and to other kinds of checkpoint.
"""

import gc
import json
import os
import signal
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from forks import free_port
from safetensors.torch import load_file, save_file
from support import END, VOCABULARY, flags, make_model, make_tokenizer, naive_logprobs
from transformers import AutoConfig, AutoModelForImageTextToText

import gats
from baselines import grpo
from common import ranks
from common.episodes import Episode, Turn, flatten
from common.policy import Student
from common.rollouts import Branch, Player
from common.run import main, parse
from common.settings import Settings
from common.vllm_sampler import VllmSampler
from envs import UsageError

roll_out = Player.play


def replies(episodes):
    return [[turn.reply for turn in episode.turns] for episode in episodes]


def other_uses(player, episode):
    """In each of these, one of two ranks has less work than the other, or none."""

    def search():
        first = yield Branch(episode, 0, "A hint.")
        second = yield Branch(episode, 0)
        return replies([first, second])

    dialogues = [Episode("", prompt) for prompt in "abc"]
    with player.awake():
        player.talk(dialogues, "talk", 1.0)
        player.talk([], "nothing", 1.0)
        asked = player.ask(["One question."], "ask", 1.0)
    return [replies(dialogues + asked), player.explore([search()], "search"), player.goals(["test 6"])]


def watched(player, tasks, group_size, key, *rest):
    groups = roll_out(player, tasks, group_size, key, *rest)
    if key == 1:
        again = roll_out(player, tasks, group_size, key)
        other = roll_out(replace(player, cfg=replace(player.cfg, seed=1)), tasks, group_size, key)
        record = [*(replies(flatten(played)) for played in (groups, again, other)), other_uses(player, groups[0][0])]
        if ranks.RANK == 0:
            Path(player.cfg.out, "samples.json").write_text(json.dumps(record))
    if key == 4 and ranks.RANK == 1:  # only the run that is to be stopped gets this far
        step = player.sampler.step
        player.sampler.step = lambda: os.kill(os.getpid(), signal.SIGTERM) or step()
    return groups


def with_a_vision_tower(folder):
    """As Qwen3.5 is published, but with full attention in every layer: the other kind has no stand-in."""
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "vocab_size": 288}
    text |= {"initializer_range": 0.15, "eos_token_id": END}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def quantised(folder):
    """Blocks of fp8 with scales, which transformers multiplies out as it loads them."""
    make_model(folder)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 32 for size in weights[name].shape], 0.25)
    save_file(weights, folder / "model.safetensors")
    method = {"quant_method": "fp8", "weight_block_size": [32, 32], "dequantize": True}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}))


CHECKPOINTS = {
    "qwen3_5": with_a_vision_tower,
    "qwen3_moe": lambda f: make_model(f, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "mixtral": lambda folder: make_model(folder, "mixtral", num_local_experts=4),
    "quantised": quantised,
}


def push_and_sample(folder):
    """The largest gap between the engine's log-probabilities and the trainer's, and its answer to a missing weight."""
    cfg = Settings(student=str(folder), max_context=64, max_new_tokens=8, precision="fp32", packing="rows")
    with closing(VllmSampler(cfg, VOCABULARY, [])) as sampler:
        student, prompt = Student(cfg), list(range(40))
        sampler.wake(student.weights())
        future = sampler.submit(0, prompt, 1.0, 0)
        while sampler.step():
            pass
        reply, logprobs = future.result()
        expected = naive_logprobs(student.model, Turn(prompt, reply, []))
        seen = {"gap": (expected - torch.tensor(logprobs)).abs().max().item(), "refusal": ""}
        sampler.sleep()
        try:
            sampler.wake((name, weight) for name, weight in student.weights() if "1.input_layernorm" not in name)
        except UsageError as error:
            seen["refusal"] = str(error)
    return seen


def young_adapter(folder):
    """How much of a small adapter's change is in the engine's bf16 weights."""
    make_model(folder, hidden_size=256, intermediate_size=256, num_hidden_layers=1, num_attention_heads=8)
    cfg = Settings(student=str(folder), max_context=64, max_new_tokens=8, precision="bf16", lora_rank=3)
    with closing(VllmSampler(cfg, VOCABULARY, [])) as sampler:
        student = Student(cfg)
        layer = student.model.model.layers[0].mlp.down_proj
        up, down = layer.lora_B["default"].weight.data, layer.lora_A["default"].weight.data
        change = 2 * up.normal_(std=1e-3) @ down
        sampler.wake(student.weights())
        identity = torch.eye(256, dtype=torch.bfloat16)
        (served,) = sampler._llm.apply_model(lambda model: model.model.layers[0].mlp.down_proj(identity)[0].T)
    return float(((served.float() - layer.base_layer.weight.float()) * change).sum() / (change * change).sum())


def more(folder):
    (folder / "young.json").write_text(json.dumps(young_adapter(folder / "young")))
    short = {"engine": "vllm", "updates": 2, "tasks_per_update": 1, "eval_tasks": 0, "max_context": 256}
    grpo.train(parse(grpo.Config, grpo.LAPTOP, flags(**short, out=folder / "shipped")))
    for name, make in CHECKPOINTS.items():
        make(folder / name)
        (folder / f"{name}.json").write_text(json.dumps(push_and_sample(folder / name)))


def save_time():
    """vLLM imports itself again in a new process for each architecture, and each engine collects garbage often."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    gc.collect = lambda *_: 0


if __name__ == "__main__":
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        save_time()
    runs = json.loads(sys.argv[1])
    folder = Path(sys.argv[2]) if sys.argv[2:] else None
    Player.play = watched
    for arguments in runs:
        ranks.start()
        port = ranks.broadcast(free_port())
        sys.argv[1:] = arguments
        main(gats.train, gats.Config, gats.LAPTOP)
        if ranks.SIZE > 1:  # the next run meets elsewhere, since torchrun's store has the keys of this one
            os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    Player.play = roll_out
    if folder:
        more(folder)
