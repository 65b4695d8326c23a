"""Small random models, synthetic episodes, and naive answers to compare the product with."""

import json
import os
import random
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from common.episodes import Episode, Turn
from common.placement import whole

ROOT = Path(__file__).parent.parent
PARITY = str(ROOT / "tests" / "parity.py")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY, END = 260, 259  # 256 bytes, "he", and three markers
SMALL = {  # settings for a run of a few seconds
    "env": PARITY,
    "updates": 2,
    "tasks_per_update": 2,
    "group_size": 4,
    "max_new_tokens": 5,
    "max_context": 512,
    "history": "all",
    "temperature": 0.6,
    "lr": 1e-3,
    "minibatch_turns": 10,
    "eval_tasks": 0,
    "eval_samples": 1,
    "engine": "transformers",
    "precision": "fp32",
}
RESCUES = SMALL | {  # for ovcsd.py and baselines/sdar.py, with `make_speller`
    "env": str(ROOT / "tests" / "lock.py"),
    "tasks_per_update": 8,
    "max_turns": 5,
    "max_new_tokens": 3,
    "lr": 1e-4,
    "minibatch_turns": 1000,
    "skill_check_tasks": 0,
}

HINTS = SMALL | {"max_turns": 3, "score_rollouts": 3, "utility_rollouts": 2, "score_tasks": 4}  # for pi_selection.py


def make_tokenizer(template=CHATML, swap=False, eos="<|im_end|>"):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "he"]
    if swap:
        pieces[:2] = pieces[1::-1]
    core = Tokenizer(BPE({piece: i for i, piece in enumerate(pieces)}, [("h", "e")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, pad_token=eos, chat_template=template)


def make_model(folder, kind="qwen2", seed=0, tokenizer=None, **changes):
    """As in Qwen, the head is longer than the tokenizer."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": 288, "max_position_embeddings": 4096}
    sizes |= {"initializer_range": 0.15, "bos_token_id": None, "eos_token_id": END, "pad_token_id": None}
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | changes)).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def make_speller(folder):
    """A random model that writes nothing but a, b, - and its stop token."""
    model = plain_model(make_model(folder, initializer_range=0.05))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.3  # a constant in the hidden state, which the head reads as a bias
        model.lm_head.weight.mul_(0.5)[:, 0] = -8
        written = [*make_tokenizer().convert_tokens_to_ids(list("ab-")), END]
        model.lm_head.weight[written, 0] = torch.tensor([0, 0, -0.25, -0.4])
    model.save_pretrained(folder)
    return str(folder)


def random_episodes(seed, count=6):
    """Growing chats and history windows, with shared openings, early branches and exact duplicates."""
    draw = random.Random(seed)

    def ids(low, high):
        return [draw.choice([0, 1, 2, END]) for _ in range(draw.randint(low, high))]

    openings = [ids(1, 12) for _ in range(2)]
    episodes = []
    for _ in range(count):
        opening = prompt = draw.choice(openings)
        turns, growing = [], draw.random() < 0.5
        for _ in range(draw.randint(0, 4)):
            turns.append(Turn(prompt, ids(1, 4), []))
            prompt = (prompt if growing else opening) + turns[-1].reply + ids(0, 3)
        episodes.append(Episode("task", turns=turns))
    return episodes


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def naive_logprobs(model, turn, temperature=1.0):
    """One turn, one ordinary forward pass, full logits."""
    logits = model(torch.tensor([turn.prompt + turn.reply])).logits[0, len(turn.prompt) - 1 : -1, :VOCABULARY]
    return (logits / temperature).log_softmax(-1)[range(len(turn.reply)), turn.reply]


@contextmanager
def recorded_gradients():
    """The whole gradient of each optimiser step, before clipping."""
    steps, clip = [], torch.nn.utils.clip_grad_norm_

    def record(weights, limit):
        steps.append(torch.cat([whole(weight.grad).flatten().cpu() for weight in weights]))
        return clip(weights, limit)

    with patch("torch.nn.utils.clip_grad_norm_", record):
        yield steps


def relative_error(ours, theirs):
    assert theirs.norm() > 0
    return float((ours - theirs).norm() / theirs.norm())


def lines(path):
    """A log's records, without the times and memory under `perf/`, which no two runs share."""
    records = map(json.loads, Path(path).read_text().splitlines())
    return [{name: value for name, value in record.items() if not name.startswith("perf/")} for record in records]


def result(run):
    return json.loads((run / "result.json").read_text())


def flags(**settings):
    return [
        f"--{name}={value if isinstance(value, str | Path) else json.dumps(value)}" for name, value in settings.items()
    ]


def launch(arguments, ranks=0, cwd=ROOT, env=None, status=0):
    """Run under plain Python, or under torchrun with `ranks` processes, and return all that was printed."""
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--rdzv_endpoint=127.0.0.1:0",
        "--rdzv_backend=c10d",
        "--local_addr=127.0.0.1",
    ]
    command = [sys.executable, *([*torchrun, f"--nproc_per_node={ranks}"] if ranks else []), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    done = subprocess.run(command, cwd=cwd, env=environment, text=True, timeout=900, capture_output=True)
    assert done.returncode == status, (done.stdout + done.stderr)[-6000:]
    return done.stdout + done.stderr
