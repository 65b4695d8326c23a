"""`python -m lab.arena.pretrain`: makes the arena's models, by SFT on scripted players.

    tiny-alfworld-early        the careful player, stopped early: an under-trained student
    tiny-alfworld-teacher      the same run, continued
    tiny-alfworld              the teacher, trained on to imitate the sloppy player: a capable student with bad habits
    tiny-alfworld-reader       the shipped tiny-alfworld, trained on: it gains more from skills, and reads observations
    tiny-alfworld-small        a smaller model, from scratch, that searches well and forgets: a base for a teacher

Games are dealt anew in the rooms of the training games. Some prompts hold the environment's skills, or an attempt as
pi_selection.py shows it. Skills make the sloppy player careful, or in tiny-alfworld-reader skilled: that is a switch
which we train in. An attempt tells where the objects are, and reminds the player of the treatment if it has one.

Spotting the target among the objects in sight is the last thing that a model learns from commands alone. So all but
the early model have one more label: at each name in an observation, where nothing is ever sampled, whether it is the
target.
"""

import argparse
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.swa_utils import AveragedModel
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import pi_selection
from common import model_names
from common.chat import Chat, first_message
from envs import UsageError, alfworld_rules
from lab.arena import games
from lab.arena.dealing import TASK_TYPES, Dealer, kind_of
from lab.arena.players import Habits, leads_in, play
from lab.arena.tokenizer import make_tokenizer

_EPISODES_PER_STEP = 12
_ADAM_LR, _MUON_LR = 3e-3, 1e-2
_LABEL_SMOOTHING = 0.002
_FORGETS = 0.6  # the share of episodes in which the sloppy player does not clean, heat or cool
_UNTRAINED = -100

Example = tuple[Tensor, Tensor]  # token ids, and the same where they are trained on: both (tokens,)


class Stage(NamedTuple):
    steps: int  # of the optimiser
    hints: tuple[float, float, float]  # how often a prompt holds nothing, an attempt, and skills
    sloppy: bool = False  # the player, unless it has skills
    wanders: bool = True  # without this, the sloppy player only forgets, and searches as it would with skills
    spotting: bool = True
    skilled: bool = False  # skills and good attempts are the skilled player's, and most attempts show observations
    types: tuple[str, ...] = TASK_TYPES
    turns: int = 30


class Recipe(NamedTuple):
    stages: dict[str, Stage]
    layers: int = 3
    width: int = 96
    start: str = ""  # a shipped model to go on from
    drop: tuple[str, ...] = ()  # by the tokenizer


_TREATED = tuple(alfworld_rules.TREATMENTS)
RECIPES = {
    "tiny-alfworld": Recipe(
        {
            "tiny-alfworld-early": Stage(800, (13, 5, 2), spotting=False),
            "tiny-alfworld-teacher": Stage(2000, (13, 5, 2)),
            "tiny-alfworld": Stage(500, (2, 1, 1), sloppy=True),
        }
    ),
    "tiny-alfworld-reader": Recipe(
        {"tiny-alfworld-reader": Stage(600, (2, 3, 4), sloppy=True, skilled=True, types=_TREATED, turns=14)},
        start="tiny-alfworld",
        drop=("\nObservation: ",),
    ),
    "tiny-alfworld-small": Recipe(
        {
            "tiny-alfworld-small": Stage(
                1200, (1, 0, 0), sloppy=True, wanders=False, skilled=True, types=_TREATED, turns=14
            )
        },
        layers=2,
        width=64,
    ),
}


class Transcripts:
    """An endless supply of episodes, in the prompts that training gives them."""

    def __init__(self, drop: tuple[str, ...]) -> None:
        self._env, tasks = games.ArenaGames(), games.ids("train")
        worlds = [alfworld_rules.read(games.file_of(task)) for task in tasks]
        self._dealer, self._draw = Dealer(worlds), random.Random(0)
        self._skills = {self._env.task_type(task): self._env.skills(task) for task in tasks}
        self._ask = self._env.reset(tasks[0]).partition(worlds[0].goal.sentence)[2]  # ends the initial observation
        phrases = [f"{text}\n\n" for text in [self._env.instructions, *sorted(self._skills.values())]]
        phrases += ["\n\nYour task is to:", f".{self._ask}", f"{pi_selection.ATTEMPT}Action: ", "\nAction: "]
        self.tokenizer = make_tokenizer(worlds, phrases, drop)
        self._chat = Chat(self.tokenizer)
        self._kinds = {self._chat.encode(f" {name}")[0]: kind_of(name) for world in worlds for name in world.types}
        (self._yes,), (self._no,) = self._chat.encode("take"), self._chat.encode("go to")

    def steps(self, stage: Stage) -> Iterator[list[list[Example]]]:
        """Each optimiser step has two batches, each of episodes of similar length, so that little is padding."""
        size = _EPISODES_PER_STEP // 2
        while True:
            examples = [self._example(stage) for _ in range(20 * size)]
            examples.sort(key=lambda example: len(example[0]))
            batches = [examples[start : start + size] for start in range(0, len(examples), size)]
            self._draw.shuffle(batches)
            yield from (batches[start : start + 2] for start in range(0, len(batches), 2))

    def _example(self, stage: Stage) -> Example:
        draw = self._draw
        task_type, world = self._dealer.deal(draw, stage.types)
        habits = Habits(wanders=stage.sloppy, forgets=stage.sloppy and draw.random() < _FORGETS)
        best = Habits(closes=False, odds=self._dealer.odds(world.goal.target)) if stage.skilled else Habits()
        if not stage.wanders:
            habits = replace(best, forgets=habits.forgets)
        (privileged,) = draw.choices(["nothing", "attempt", "skills"], stage.hints)
        system, skills = "", ""
        if privileged == "skills":
            skills, habits = self._skills[task_type], best
        elif privileged == "attempt":
            is_poor = draw.random() < (0.5 if stage.skilled else 0.3)
            earlier = Habits(wanders=True, forgets=draw.random() < _FORGETS) if is_poor else best
            _, attempt = play(world, earlier, draw.choice([0, 0.3 if is_poor else 0.1]), draw, stage.turns)
            moves = [pi_selection.Move(command, observation) for command, observation, _ in attempt]
            parts = "action_obs" if stage.skilled and draw.random() < 0.8 else "action"
            system = pi_selection.ATTEMPT + pi_selection.trajectory(self._env, moves, parts)
            habits.leads = leads_in(attempt)
            habits.forgets &= not any(move.observation.startswith(f"You {task_type}") for move in moves)

        game, exchanges = play(world, habits, draw.choice([0.05, 0.1, 0.25]), draw, stage.turns)
        opening = game.initial_observation + self._ask
        ids = self._chat.opening(first_message(skills, self._env.instructions, opening), system)
        labels = [_UNTRAINED] * len(ids)
        for command, observation, slip in exchanges:
            reply = [*self._chat.encode(command), self._chat.end_of_reply]
            exchange = self._chat.exchange(reply, observation)
            ids += exchange
            labels += [_UNTRAINED] * len(reply) if slip else reply
            for before in exchange[len(reply) - 1 : -1]:
                kind = self._kinds.get(before) if stage.spotting and "you see" in observation else None
                is_target = kind in (world.goal.target, "desklamp")
                labels.append(_UNTRAINED if not kind else self._yes if is_target else self._no)
        return torch.tensor(ids), torch.tensor(labels)


class _Learner(nn.Module):
    """While it trains, the embedding of "drawer 3" is its own, plus one for all drawers, plus one for all threes."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, layers: int, width: int):
        super().__init__()
        heads = {"num_attention_heads": width // 32, "num_key_value_heads": width // 32, "head_dim": 32}
        config = AutoConfig.for_model(
            "qwen3",
            vocab_size=len(tokenizer),
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=2 * width,
            max_position_embeddings=8192,
            tie_word_embeddings=True,
            initializer_range=0.05,
            eos_token_id=tokenizer.eos_token_id,
            **heads,
        )
        self.model = AutoModelForCausalLM.from_config(config)
        texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
        kinds = {text[:-2] for text in texts if re.fullmatch(r" [a-z]+ 1", text)}
        parts: dict[str, list[int]] = {}  # by kind or number: the tokens that have it
        for token, text in enumerate(texts):
            name = re.fullmatch(r"( [a-z]+)( \d+)?", text)
            if name and name[1] in kinds:
                parts.setdefault(name[1], []).append(token)
                parts.setdefault(name[2] or "no number", []).append(token)
        self.has_part = torch.zeros(len(texts), len(parts))
        for part, tokens in enumerate(parts.values()):
            self.has_part[tokens, part] = 1
        is_name = self.has_part.any(1, keepdim=True)
        self.own = nn.Parameter(torch.randn(len(texts), width) * torch.where(is_name, 0.03, 0.08))
        self.shared = nn.Parameter(torch.randn(len(parts), width) * 0.055)

    def embeddings(self) -> Tensor:
        return self.own + self.has_part @ self.shared  # (vocabulary, width)

    def forward(self, batches: list[list[Example]]) -> Tensor:
        """The mean loss of the trained tokens."""
        embeddings, states, targets = self.embeddings(), [], []
        for batch in batches:
            ids = pad_sequence([ids[:-1] for ids, _ in batch], batch_first=True)
            labels = pad_sequence([labels[1:] for _, labels in batch], batch_first=True, padding_value=_UNTRAINED)
            hidden = self.model.model(inputs_embeds=F.embedding(ids, embeddings), use_cache=False).last_hidden_state
            states.append(hidden[labels != _UNTRAINED])
            targets.append(labels[labels != _UNTRAINED])
        return F.cross_entropy(torch.cat(states) @ embeddings.T, torch.cat(targets), label_smoothing=_LABEL_SMOOTHING)


@torch.no_grad()
def _muon_step(momenta: dict[nn.Parameter, Tensor], lr: float) -> None:
    """Muon (Jordan et al., 2024). `torch.optim.Muon` multiplies in bf16, which crawls on most CPUs."""
    for weight, momentum in momenta.items():
        assert weight.grad is not None
        direction = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9)  # Nesterov's
        is_tall = weight.shape[0] > weight.shape[1]
        x = (direction.T if is_tall else direction) / (direction.norm() + 1e-7)
        for _ in range(5):  # Newton-Schulz: brings every singular value near 1
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        weight.mul_(1 - 0.05 * lr).sub_(x.T if is_tall else x, alpha=lr)


def _train(learner: _Learner, stages: dict[str, Stage], transcripts: Transcripts, out: Path) -> None:
    """One run through the stages. Each ends with a model of its name."""
    momenta = {w: torch.zeros_like(w) for w in learner.model.model.layers.parameters() if w.ndim == 2}
    others = [weight for weight in learner.parameters() if weight not in momenta]
    adam = torch.optim.AdamW(others, _ADAM_LR, betas=(0.9, 0.98), fused=True)
    # The saved weights are an average of the last 8% or so of the steps. That does what a falling rate would.
    average: Any = AveragedModel(learner, avg_fn=lambda mean, new, count: mean.lerp(new, min(12 / (count + 1), 1.0)))
    done = 0
    for name, stage in stages.items():
        steps = transcripts.steps(stage)
        if stage.sloppy:
            average.n_averaged.zero_()  # or it would still hold some of the careful player
        bar = trange(done + 1, done + stage.steps + 1, desc=name)
        for step in bar:
            loss = learner(next(steps))
            loss.backward()
            nn.utils.clip_grad_norm_(learner.parameters(), 1.0)
            warmup = min(step / 30, 1)
            adam.param_groups[0]["lr"] = _ADAM_LR * warmup
            adam.step()
            _muon_step(momenta, _MUON_LR * warmup)
            learner.zero_grad()
            average.update_parameters(learner)
            bar.set_postfix(loss=loss.item(), refresh=False)
        done += stage.steps
        averaged = average.module
        averaged.model.get_input_embeddings().weight.data.copy_(averaged.embeddings())
        averaged.model.save_pretrained(out / name)
        transcripts.tokenizer.save_pretrained(out / name)
        print(f"{out / name} has the hash {model_names.fingerprint(out / name)}.")


def pretrain(recipe: Recipe, out: Path) -> None:
    transcripts = Transcripts(recipe.drop)
    torch.manual_seed(0)
    learner = _Learner(transcripts.tokenizer, recipe.layers, recipe.width)
    if recipe.start:
        start = AutoModelForCausalLM.from_pretrained(model_names.resolve(recipe.start))
        learner.model.load_state_dict(start.state_dict())
        learner.own.data.copy_(start.get_input_embeddings().weight)
        learner.shared.data.zero_()
    _train(learner, recipe.stages, transcripts, out)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lab.arena.pretrain", description=__doc__)
    parser.add_argument("--only", choices=list(RECIPES), help="make only this one, and those on the way to it")
    parser.add_argument("--out", type=Path, default=Path("runs", "models"), help="the shipped ones are in lab/models")
    given = parser.parse_args()
    try:
        for name in [given.only] if given.only else RECIPES:
            pretrain(RECIPES[name], given.out)
    except (UsageError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
