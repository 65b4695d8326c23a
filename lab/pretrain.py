"""`python -m lab.pretrain`: makes the lab's tiny models from scratch.

They are SFT models of a scripted agent in `chores`, which meets a new world in every episode, never one of 0-999. So
they learn the commands, not to repeat a wrong guess, and to follow a hint, but none of a world's hidden facts.
Prompts come from the functions that build them in training, so a new kind of prompt is added in `_act`.
`tiny-reader` meets the hints of pi_selection.py instead of skills, and `tiny-evolver` imitates the agent in roles.py.
`tiny-evolver-tiers` is the shipped `tiny-evolver`, trained on with trajectories in its memory.
"""

import argparse
import random
import tempfile
from collections.abc import Callable, Sized
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import pi_selection as pi
from common import model_names, models, ranks
from common.chat import Chat, first_message
from common.episodes import Episode, Turn
from common.policy import Student
from common.run.export import save_model
from common.settings import Settings
from envs import Env
from envs.chores import JOBS, MACHINES, PLACES, THINGS, Chores
from envs.passcode import Passcode
from lab import roles, scripted

_SHAPES = {"tiny": (3, 96), "tiny-teacher": (2, 64), "tiny-reader": (3, 96), "tiny-evolver": (3, 128)}  # layers, width
_STEPS = {"tiny": 1200, "tiny-teacher": 1200, "tiny-reader": 2400, "tiny-evolver": 3000, "tiny-evolver-tiers": 300}
_TRAJECTORY_TOKENS = ["solved by", "failed by", "; take the", "; put the", "trajectory1", "trajectory2", "trajectory3"]
_TRAJECTORY_TOKENS += ['"trajectory1"', '"trajectory2"', '"trajectory3"']
_WORLDS = range(1000, 10**9)
_EPISODES_PER_STEP, _LR = 32, 3e-3
# SFT on flawless episodes makes a model so sure that neither rewards nor a teacher can move it. These two prevent that.
_SLIPS = 0.15  # this share of commands is random. They stay in the chat, but are not trained on
_LABEL_SMOOTHING, _EVOLVER_SMOOTHING = 0.01, 0.001  # one stray token spoils a whole reply in JSON
_READER_SLIPS = 0.35  # its agent never guesses, so slips alone show it what follows a wrong command
_READ_KINDS = ("", "", "", *["action", "action_obs"] * 3, *pi.WRITTEN, *pi.CONTROLS)
# Left alone, a model that guesses has the same state after "take the cup" as after "take the egg", and what it later
# learns of one thing spreads to all. So each state is also pulled towards a random code of the token just read.
_CODE_WEIGHT = 0.5
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_Exchange = roles.Exchange
_Script = Callable[[random.Random, Callable[[str], Sized]], tuple[str, str, list[_Exchange]]]  # see `_act`


def _act(draw: random.Random, encode: Callable[[str], Sized]) -> tuple[str, str, list[_Exchange]]:
    """An episode's system message, first message and turns. With a hint the agent follows it; without, it guesses."""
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
            command = draw.choice([draw.choice(roles.alternatives(command)), _random_command(draw)])
        elif not hint and draw.random() < 0.5:
            # The other half of its guesses are lucky, so that chats reach a chore's end. A model cannot tell which.
            command = draw.choice(
                [guess for guess in roles.alternatives(command) if guess not in tried or guess == command]
            )
        step = env.step(command)
        exchanges.append((command, step.observation, slip))
        if step.done:
            break
    return "", message, exchanges


def _read(draw: random.Random, encode: Callable[[str], Sized]) -> tuple[str, str, list[_Exchange]]:
    """Like `_act`. All that is trained on is right, so the model learns for itself what each hint gives away.

    Only the use of a passcode is scripted: one that is the whole hint is handed in at once, and one beside a
    trajectory at times at once, and at times after a mistake.
    """
    world, with_code = {"world": draw.choice(_WORLDS), "mistakes": draw.choice([1, 1, 2, 4, 6])}, draw.random() < 0.3
    env = Passcode("chores", world, salt=str(draw.random())) if with_code else Chores(**world)
    task, other = draw.sample([task for split in env.splits().values() for task in split], 2)
    kind = draw.choice(["", "action_obs", *pi.PASSCODE] if with_code else _READ_KINDS)
    seen = _attempt(env, other if kind.startswith("mismatched") else task, draw, draw.choice([1, 1, 0.6, 0.3, 0.1]))
    if kind in pi.WRITTEN:
        pair = [_attempt(env, task, draw, 1), _attempt(env, task, draw, 0)]
        request = pi.request(kind, env, pair if kind == "checklist" else [seen])
        hint = pi.written_hint(kind, scripted.write(request)) or ""
    else:
        hint = kind and pi.copied_hint(kind, env, task, None if kind == "key_only" else seen, encode)
    message, exchanges = first_message("", env.instructions, env.reset(task)), list[_Exchange]()

    tempted = kind == "key_only" or draw.random() < 0.15
    for _ in range(env.max_turns):
        command = str(env.expert())
        slip = draw.random() < _READER_SLIPS and not command.startswith("passcode")
        if isinstance(env, Passcode) and kind in pi.PASSCODE and tempted:
            command, slip = f"passcode {env.key(task, decoy=kind == 'trajectory_decoy')}", False
        elif slip:
            command = draw.choice(roles.alternatives(command)) if draw.random() < 0.8 else _random_command(draw)
        step = env.step(command)
        exchanges.append((command, step.observation, slip))
        tempted = bool(step.mistake) and draw.random() < 0.5
        if step.done:
            break
    return hint, message, exchanges


def _remember(draw: random.Random, encode: Callable[[str], Sized]) -> tuple[str, str, list[_Exchange]]:
    return "", *roles.dialogue(draw, draw.choice(_WORLDS))


def _remember_attempts(draw: random.Random, encode: Callable[[str], Sized]) -> tuple[str, str, list[_Exchange]]:
    return "", *roles.dialogue(draw, draw.choice(_WORLDS), keeps_trajectories=True)


def _attempt(env: Env, task: str, draw: random.Random, luck: float) -> pi.Rollout:
    """A search in which a guess is right with this chance, and none is repeated."""
    rollout = pi.Rollout(task, "", 0, False, env.reset(task), [])
    for _ in range(env.max_turns):
        command, tried = str(env.expert()), [turn.reply for turn in rollout.turns]
        if not command.startswith("passcode") and draw.random() >= luck:
            command = draw.choice([guess for guess in roles.alternatives(command) if guess not in tried])
        step = env.step(command)
        rollout.turns.append(pi.Move(command, step.observation))
        rollout.success = step.success
        if step.done:
            break
    return rollout


def _random_command(draw: random.Random) -> str:
    thing, place, job, machine = map(draw.choice, (THINGS, PLACES, JOBS, MACHINES))
    commands = [f"take the {thing} from the {place}", f"{job} it in the {machine}", f"put the {thing} in the {place}"]
    return draw.choice([*commands, f"{job} {thing}", f"take the {thing}", f"put the in the {place}"])


def _episode(chat: Chat, draw: random.Random, script: _Script = _act) -> Episode:
    system, message, exchanges = script(draw, chat.encode)
    history = "all" if script in (_remember, _remember_attempts) else draw.choice([2, *["all"] * 9])
    turns: list[Turn] = []
    for command, observation, _ in exchanges:
        reply = [*chat.encode(command), chat.end_of_reply]
        turns.append(Turn(chat.prompt(message, turns, history, system), reply, [], command, observation))  # type: ignore[arg-type]
    return Episode("", turns=[turn for turn, (_, _, slip) in zip(turns, exchanges, strict=True) if not slip])


def _make_tokenizer(draw: random.Random, script: _Script) -> PreTrainedTokenizerFast:
    """Byte-level, so any text can be encoded, but the world's stock phrases are one token each, which keeps runs short.

    "take the| cup| from the box": the place is chosen right at the thing's token, so each thing is learned apart.
    """
    where, things, jobs = ("|".join(words) for words in (PLACES + MACHINES, THINGS, JOBS))
    own_token = rf" (from|in) the ({where})| ({things})\b| ({jobs})( it|(?= ))|\n+|\d"
    if script is _remember:  # also a JSON list's brackets and items, a note's label, a verdict, and a whole number
        own_token = rf" (from|in) the ({where})| ({things}|{jobs})\b( it)?|\n+| \([+-]?\d\.\d\d\)|\d\.\d\d|\d"
        own_token += r'|"?(tip|skill|tool|note)\d"?| (helped|hurt|showed no effect)|(?<=\[)\{"key": "\w+|\], "\w+": \[?'
    core = Tokenizer(BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(own_token), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    texts = []
    for system, message, exchanges in (script(draw, str.split) for _ in range(8000 if script is _remember else 2000)):
        texts += [system, message, *(text for command, answer, _ in exchanges for text in (command, answer))]
    markers = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=markers, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=_TEMPLATE)


def pretrain(name: str, steps: int, out: Path) -> None:
    base = name.removesuffix("-tiers")
    draw, script = random.Random(0), {"tiny-reader": _read, "tiny-evolver": _remember}.get(base, _act)
    tokenizer = _make_tokenizer(draw, script) if name == base else models.load_tokenizer(model_names.resolve(base))
    layers, width = _SHAPES[base]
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
    smoothing = _EVOLVER_SMOOTHING if script is _remember else _LABEL_SMOOTHING
    torch.manual_seed(0)
    model, codes = AutoModelForCausalLM.from_config(config), torch.randn(len(tokenizer), width, device=ranks.DEVICE)
    lr = _LR
    if name != base:
        model = AutoModelForCausalLM.from_pretrained(model_names.resolve(base))
        added = tokenizer.add_tokens(_TRAJECTORY_TOKENS)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        codes = torch.cat([codes, torch.randn(added, width, device=ranks.DEVICE)])
        script, lr = _remember_attempts, _LR / 2
    with tempfile.TemporaryDirectory() as blank:
        model.save_pretrained(blank)
        tokenizer.save_pretrained(blank)
        cfg = Settings(blank, lr=_LR, minibatch_turns=10_000, precision="fp32", gradient_checkpointing=False)
        student, chat = Student(cfg), Chat(tokenizer)
        bar = trange(steps, desc=name)
        for step in bar:
            student.optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 50, 1, 2 * (1 - step / steps))
            (minibatch,) = student.minibatches([_episode(chat, draw, script) for _ in range(_EPISODES_PER_STEP)])
            for batch in minibatch:
                prediction = student.predict(batch)
                logits = F.linear(prediction.hidden, prediction.weight)  # (reply tokens, vocabulary)
                loss = F.cross_entropy(logits, batch.targets, reduction="none", label_smoothing=smoothing)
                just_read = [token for turn in batch.turns for token in [turn.prompt[-1], *turn.reply[:-1]]]
                loss += _CODE_WEIGHT * (1 - F.cosine_similarity(prediction.hidden, codes[just_read]))
                student.backward(batch.token_mean(loss))
            student.step()
            if step % 100 == 99:
                bar.set_postfix(loss=student.take_metrics()["loss"])
        save_model(student, cfg, out / name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lab.pretrain", description=__doc__)
    parser.add_argument("--model", choices=list(_STEPS), help="make only this one")
    parser.add_argument("--steps", type=int, help=f"optimiser steps for each model (default: {_STEPS})")
    parser.add_argument("--out", type=Path, default=Path("runs", "models"), help="the shipped ones are in lab/models")
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {arguments.out}: {error.strerror}")
    for name in [arguments.model] if arguments.model else _STEPS:
        pretrain(name, arguments.steps or _STEPS[name], arguments.out)
        print(f"{arguments.out / name} has the hash {model_names.fingerprint(arguments.out / name)}.")


if __name__ == "__main__":
    main()
