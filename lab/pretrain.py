"""`python -m lab.pretrain`: makes the models `tiny` and `tiny-teacher` from scratch.

They clone a scripted player of `chores`, who meets a new world in every episode, never one of the worlds 0-999. So
they learn the commands, not to repeat a wrong guess, and to follow a hint, but none of a world's hidden facts.
Prompts come from the functions that build them in training, so a new kind of prompt is added in `_episode`.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from common import models, ranks
from common.chat import Chat, first_message
from common.episodes import Episode, Turn
from common.policy import Student
from common.settings import Settings
from envs.chores import JOBS, MACHINES, PLACES, THINGS, Chores

_SHAPES = {"tiny": (3, 96), "tiny-teacher": (2, 64)}  # layers and width
_WORLDS = range(1000, 10**9)
_EPISODES_PER_STEP, _LR = 32, 3e-3
# A clone of flawless play is so sure of itself that neither rewards nor a teacher can move it. These two prevent that.
_SLIPS = 0.15  # this share of commands is random. They stay in the chat, but are not trained on
_LABEL_SMOOTHING = 0.01
# Left alone, a model that guesses has the same state after "take the cup" as after "take the egg", and what it later
# learns of one thing spreads to all. So each state is also pulled towards a random code of the token just read.
_CODE_WEIGHT = 0.5
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_Exchange = tuple[str, str, bool]  # a command, the world's answer, and whether the command was a slip


def _play(draw: random.Random) -> tuple[str, list[_Exchange]]:
    """The first message and the turns of one episode. With a hint the player follows it; without, it guesses."""
    env = Chores(world=draw.choice(_WORLDS), mistakes=draw.randint(1, 4))
    task, other_task = draw.sample([task for split in env.splits().values() for task in split], 2)
    hint = env.skills(task) if draw.random() < 0.5 else ""
    if hint and draw.random() < 0.5:
        hint = " ".join(draw.sample([hint, env.skills(other_task)], 2))  # facts that do not matter here
    message = first_message(hint, env.instructions, env.reset(task))

    exchanges: list[_Exchange] = []
    for _ in range(env.max_turns):
        tried = [command for command, _, _ in exchanges]
        command, slip = env.expert(), draw.random() < _SLIPS
        if slip:
            command = draw.choice([draw.choice(_alternatives(command)), _random_command(draw)])
        elif not hint and draw.random() < 0.5:
            # The other half of its guesses are lucky, so that chats reach a chore's end. A model cannot tell which.
            command = draw.choice([guess for guess in _alternatives(command) if guess not in tried or guess == command])
        step = env.step(command)
        exchanges.append((command, step.observation, slip))
        if step.done:
            break
    return message, exchanges


def _alternatives(command: str) -> list[str]:
    """The same command with each place, or each machine."""
    start, _, where = command.rpartition(" the ")
    return [f"{start} the {option}" for option in (PLACES if where in PLACES else MACHINES)]


def _random_command(draw: random.Random) -> str:
    thing, place, job, machine = map(draw.choice, (THINGS, PLACES, JOBS, MACHINES))
    commands = [f"take the {thing} from the {place}", f"{job} it in the {machine}", f"put the {thing} in the {place}"]
    return draw.choice([*commands, f"{job} {thing}", f"take the {thing}", f"put the in the {place}"])


def _episode(chat: Chat, draw: random.Random) -> Episode:
    message, exchanges = _play(draw)
    history = draw.choice([2, *["all"] * 9])
    turns: list[Turn] = []
    for command, observation, _ in exchanges:
        reply = [*chat.encode(command), chat.end_of_reply]
        turns.append(Turn(chat.prompt(message, turns, history), reply, [], command, observation))  # type: ignore[arg-type]
    return Episode("", turns=[turn for turn, (_, _, slip) in zip(turns, exchanges, strict=True) if not slip])


def _make_tokenizer(draw: random.Random) -> PreTrainedTokenizerFast:
    """Byte-level, so any text can be encoded, but the world's stock phrases are one token each, which keeps runs short.

    "take the| cup| from the box": the place is chosen right at the thing's token, so each thing is learned apart.
    """
    where, things, jobs = ("|".join(words) for words in (PLACES + MACHINES, THINGS, JOBS))
    own_token = rf" (from|in) the ({where})| ({things})\b| ({jobs})( it|(?= ))|\n+|\d"
    core = Tokenizer(BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(own_token), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    texts = []
    for message, exchanges in (_play(draw) for _ in range(2000)):
        texts += [message, *(text for command, answer, _ in exchanges for text in (command, answer))]
    markers = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=markers, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=_TEMPLATE)


def pretrain(name: str, steps: int, out: Path) -> None:
    draw = random.Random(0)
    tokenizer, (layers, width) = _make_tokenizer(draw), _SHAPES[name]
    config = AutoConfig.for_model(
        "qwen3",
        vocab_size=len(tokenizer),
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=width // 32,
        num_key_value_heads=width // 32,
        head_dim=32,
        max_position_embeddings=4096,
        tie_word_embeddings=False,
        initializer_range=0.05,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model, codes = AutoModelForCausalLM.from_config(config), torch.randn(len(tokenizer), width, device=ranks.DEVICE)
    with tempfile.TemporaryDirectory() as blank:
        model.save_pretrained(blank)
        tokenizer.save_pretrained(blank)
        cfg = Settings(blank, lr=_LR, minibatch_turns=10_000, precision="fp32", gradient_checkpointing=False)
        student, chat = Student(cfg), Chat(tokenizer)
        for step in (bar := trange(steps, desc=name)):
            student.optimizer.param_groups[0]["lr"] = _LR * min((step + 1) / 50, 1, 2 * (1 - step / steps))
            (minibatch,) = student.minibatches([_episode(chat, draw) for _ in range(_EPISODES_PER_STEP)])
            for batch in minibatch:
                prediction = student.predict(batch)
                logits = F.linear(prediction.hidden, prediction.weight)  # (reply tokens, vocabulary)
                loss = F.cross_entropy(logits, batch.targets, reduction="none", label_smoothing=_LABEL_SMOOTHING)
                just_read = [token for turn in batch.turns for token in [turn.prompt[-1], *turn.reply[:-1]]]
                loss += _CODE_WEIGHT * (1 - F.cosine_similarity(prediction.hidden, codes[just_read]))
                student.backward(batch.token_mean(loss))
            student.step()
            if step % 100 == 99:
                bar.set_postfix(loss=student._take_metrics()["loss"])
        student.save(out / name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lab.pretrain", description=__doc__)
    parser.add_argument("--model", choices=list(_SHAPES), help="make only this one")
    parser.add_argument("--steps", type=int, default=1200, help="optimiser steps for each model")
    parser.add_argument("--out", type=Path, default=Path("runs", "models"), help="the shipped ones are in lab/models")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {arguments.out}: {error.strerror}")
    for name in [arguments.model] if arguments.model else _SHAPES:
        pretrain(name, arguments.steps, arguments.out)
        print(f"{arguments.out / name} has the hash {models.fingerprint(arguments.out / name)}.")


if __name__ == "__main__":
    main()
