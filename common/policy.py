"""The models that score replies: a frozen `Policy`, and the `Student`, which also learns.

With several ranks, every method here is collective: all ranks call it, with the same episodes, in the same order.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSet
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from common import attention, costs, lora, model_names, models, placement, ranks
from common._interrupts import RunError
from common.episodes import Episode, Turn, turns_of
from common.logits import Prediction, TopK, token_logprobs, top_k
from common.packing import Batch, pack, pack_here, split_minibatches
from common.settings import Settings, require
from envs import UsageError

_MOST_SKIPS = 3  # steps in a row that are not finite, which end the run


class Policy:
    """A model that scores replies. By itself it is frozen: a teacher or a reference."""

    gives: Literal["all", "top_k", "sampled"] = "all"  # the tokens of a distribution whose probabilities it tells
    packs_trees = False  # whether turns that share a prefix compute it once. Otherwise they are padded rows
    swap: Tensor | None = None  # all its ids, with its end of a reply and the student's exchanged, if they differ

    def __init__(self, name: str, cfg: Settings, retell: Callable[[Episode, str], Episode] | None = None) -> None:
        self.retell = retell  # puts an episode's replies into the prompts that this model reads, with a hint
        self._cfg = cfg
        self.tokenizer = models.load_tokenizer(name)
        self.vocabulary = models.vocabulary_size(name, self.tokenizer)
        if name != cfg.student:  # a teacher's distributions are renormalised over the ids that the student has
            with suppress(UsageError):
                self.vocabulary = models.shared_vocabulary(name, model_names.resolve(cfg.student)) or self.vocabulary
        self._positions = models.context_limit(name) or math.inf
        self.model = models.map_model(name)
        self._prepare()
        self.body = placement.Body(self.model, models.compute_dtype(cfg), cfg.sharding)
        placement.check_logprobs(name, self, cfg)
        self._choose_packing(name)
        self.body.show_shards()

    def predict(self, batch: Batch) -> Prediction:
        """One forward pass: next-token distributions at the reply tokens. `common.logits` makes their logits later."""
        if batch.is_tree and not self.packs_trees:
            return self.predict_instead(batch, {turn: turn for turn in batch.turns})
        learns = isinstance(self, Student) and torch.is_grad_enabled()
        with costs.phase("training" if learns else "scoring"):
            hidden = self.body(batch.inputs).flatten(0, 1)  # (tokens, width)
        if learns:
            costs.tokens["trained"] += len(hidden)
        dtype = self.body.dtype
        head = self.model.get_output_embeddings()
        config = self.model.config.get_text_config()
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", 1)
        # FSDP has gathered the embedding and the head. The student keeps them until its step, but a frozen model
        # would hold them for good, so it gives them back and the prediction gets a copy of the head.
        reshards = isinstance(self.body, FSDPModule) and not isinstance(self, Student)
        weight = head.weight.to(dtype, copy=reshards)
        bias = None if head.bias is None else head.bias.to(dtype, copy=reshards)
        if reshards:
            self.body.show_shards()
        return Prediction(
            hidden[batch.positions].to(dtype),
            weight,
            bias,
            self._cfg.temperature,
            scale=scale / getattr(config, "logits_scaling", 1),
            cap=getattr(config, "final_logit_softcapping", None),
            vocabulary=self.vocabulary,
            columns=None if self.swap is None else self.swap[: self.vocabulary],
        )

    @torch.no_grad()
    def predict_instead(self, batch: Batch, others: Mapping[Turn, Turn]) -> Prediction:
        """`predict` without gradients, for the same replies after other prompts: those of `others[turn]`."""
        turns = [others[turn] for turn in batch.turns]
        self._require_room(turns)
        hidden: dict[Turn, Tensor] = {}
        for part in pack_here(turns, self._cfg.batch_tokens, self.packs_trees):
            prediction = self.predict(part)
            hidden |= part.by_turn(prediction.hidden)
        no_tokens = prediction.hidden[:0]  # so that an empty batch has the right width too
        return replace(prediction, hidden=torch.cat([no_tokens, *(hidden[turn] for turn in turns)]))

    def logprobs(self, batch: Batch) -> Tensor:
        """Of the sampled tokens, at the training temperature, as (reply tokens,)."""
        return token_logprobs(self.predict(batch), batch.targets if self.swap is None else self.swap[batch.targets])

    @torch.no_grad()
    @costs.phase("scoring")
    def score(self, episodes: list[Episode], hints: list[str] | None = None) -> dict[Turn, Tensor]:
        """The log-probabilities of every turn's reply, without gradients, on the CPU of every rank.

        `hints` has a privileged text for each episode, which only this model sees. The keys are the student's turns.
        """
        seen = self.view(episodes, hints)
        turns = list(seen.values())
        if hints:
            self._require_room(turns)
        own: dict[Turn, Tensor] = {}
        for batch in self.batches(turns):
            own |= batch.by_turn(self.logprobs(batch).cpu())
        logprobs = _from_all_ranks(turns, own)
        return {turn: logprobs[seen[turn]] for turn in seen}

    def view(self, episodes: list[Episode], hints: list[str] | None = None) -> dict[Turn, Turn]:
        """Each of the student's turns as this model reads it: the same reply, after a prompt with the hint.

        A turn may then be too long to be scored, so a caller can use this to find those that it must leave out.
        """
        if hints is None:
            return {turn: turn for turn in turns_of(episodes)}
        if self.retell is None:
            raise TypeError("Only a model from `run.load`, `run.load_teacher` or `run.reference` can read hints.")
        hinted = turns_of([self.retell(episode, hint) for episode, hint in zip(episodes, hints, strict=True)])
        return dict(zip(turns_of(episodes), hinted, strict=True))

    def batches(self, turns: list[Turn], episodes: list[Episode] | None = None) -> list[Batch]:
        """This rank's micro-batches of these turns, for `predict`. To train, use `Student.minibatches`.

        A teacher that reads them in its own way needs the `episodes` that they are from.
        """
        batches = pack([Episode("", turns=turns)], self._cfg.batch_tokens, self.packs_trees) if turns else []
        return [replace(batch, episodes=episodes or [Episode("", turns=turns)]) for batch in batches]

    @torch.no_grad()
    @costs.phase("scoring")
    def top_k(self, chosen: Mapping[Turn, Tensor], k: int) -> dict[Turn, TopK]:
        """The distributions at those reply tokens where `chosen[turn]` is 1, on the CPU of every rank."""
        turns = list(chosen)
        numbers = {turn: number for number, turn in enumerate(turns)}
        own = {}
        for batch in self.batches(turns):
            top = top_k(self.predict(batch).at(batch.per_token(chosen) > 0), k)
            counts = [int(chosen[turn].sum()) for turn in batch.turns]
            for turn, ids, logprobs in zip(batch.turns, top.ids.split(counts), top.logprobs.split(counts), strict=True):
                # Copies, since a view would take its whole batch along to the other ranks.
                own[numbers[turn]] = TopK(ids.to("cpu", copy=True), logprobs.to("cpu", copy=True))
        return {turns[number]: top for part in ranks.gather(own) for number, top in part.items()}

    def unload(self) -> None:
        """Give the memory back for good."""
        del self.model, self.body
        gc.collect()  # FSDP's hooks form reference cycles
        torch.cuda.empty_cache()

    def _require_room(self, turns: list[Turn]) -> None:
        longest = max((len(turn.prompt) + len(turn.reply) for turn in turns), default=0)
        require(
            longest <= self._positions,
            f"With any hint, a turn has {longest} tokens, but {self.model.name_or_path} has {self._positions} "
            "positions. Shorten the hints, or lower --max_context.",
        )

    def _prepare(self) -> None:
        """Change the model before it is placed on the device."""

    def _make_trainable(self) -> None:
        if self._cfg.lora_rank:
            lora.add_adapters(self.model, self._cfg.lora_rank, self._cfg.seed)
        else:
            self.model.requires_grad_(True)
        self.model.eval()  # no dropout, ever: the trainer must score the distribution that the sampler drew from

    def _choose_packing(self, name: str) -> None:
        """A tree if the model reads one rightly, on this device. Rows take far longer, so say which it is."""
        if self._cfg.packing == "rows":
            why = "--packing is rows"
        elif not attention.is_plain(self.model):
            why = "it has layers other than plain causal attention"
        else:
            error = _tree_error(self.body, self.tokenizer)
            tolerance = 0.05 if self.body.dtype == torch.bfloat16 else 1e-4
            self.packs_trees = error <= tolerance
            attention.use_packed_attention(self.model, self.packs_trees)
            why = f"a tree changes its hidden states by {error:.2g} of their size, and only {tolerance} is rounding"
        if self.packs_trees:
            ranks.say(f"Packing for {name}: a tree.")
        else:
            require(self._cfg.packing != "tree", f"{name} cannot be packed as a tree, since {why}. Use --packing auto.")
            ranks.say(f"Packing for {name}: padded rows, which repeat shared prefixes, since {why}.")


@dataclass
class _OldPolicy:
    """pi_old is the student before an update's first step. We keep its log-probabilities, and no copy of its weights.

    1. Until that step, the present weights are pi_old, so the training pass gives `logprobs` for free.
    2. Just before that step, `Student.step` scores the turns of the later minibatches, if the method uses a ratio.
    3. From then on, `new_and_old_logprobs` looks them up, until `run.log` ends the update.
    """

    logprobs: MutableMapping[Turn, Tensor] = field(default_factory=WeakKeyDictionary)
    is_used: bool = False  # whether the method has called `new_and_old_logprobs`
    turns: list[Turn] = field(default_factory=list)  # those whose pi_old is still the present weights
    skipped: set[Turn] = field(default_factory=set)  # those of them that are in no batch
    past_turns: MutableSet[Turn] = field(default_factory=WeakSet)  # those whose pi_old a step has replaced


class Student(Policy):
    """The model in training, with its optimiser. One update makes these calls, in this order:

        for minibatch in student.minibatches(episodes):     the present weights become the old policy
            for batch in minibatch:                         this rank's micro-batches
                student.predict(batch)                      or `logprobs`, or `new_and_old_logprobs` for a ratio
                student.backward(batch.token_mean(loss))    once for each batch, even if it is empty
            student.step()                                  once for each minibatch
        run.log(episodes)                                   calls `take_metrics`

    Targets that must not move with the weights (`score`, `top_k`) are computed before `minibatches`.
    """

    def __init__(self, cfg: Settings) -> None:
        super().__init__(cfg.student, cfg)
        self.parameters = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(self.parameters.values(), cfg.lr, weight_decay=cfg.weight_decay, fused=True)
        self.version = 0  # counts the changes of the weights
        self._this_step: dict[str, float] = defaultdict(float)  # this rank's parts of the metrics
        self._skips_in_a_row = 0
        self._begin_update()

    def minibatches(
        self,
        episodes: list[Episode],
        skip_where_zero: Mapping[Turn, float] | None = None,
        epochs: int = 1,
        old_logprobs: Mapping[Turn, Tensor] | None = None,
    ) -> Iterator[list[Batch]]:
        """For each optimiser step, this rank's micro-batches. The present weights become the old policy.

        A turn keeps that old policy through all `epochs`, and through further calls in the same update. If you have
        `score(episodes)` already, pass it as `old_logprobs`, which saves computing it again.
        A turn whose entry in `skip_where_zero` is 0 is in no batch, so *every* term of its loss is dropped. That saves
        time where the loss is a multiple of the advantage.
        """
        turns = turns_of(episodes)
        skipped = {turn for turn in turns if skip_where_zero is not None and skip_where_zero[turn] == 0}
        self._old.turns = [turn for turn in turns if turn not in self._old.past_turns]
        self._old.skipped = skipped
        self._old.logprobs.update(old_logprobs or {})

        minibatches = split_minibatches(episodes, self._cfg.minibatch_turns)
        for minibatch in minibatches * epochs:
            # `token_mean` divides by this minibatch's reply tokens, and `episode_mean` by the mean number of episodes
            # in a minibatch. Otherwise long episodes, of which fewer fit, would each count for more.
            mean_episodes = sum(map(len, minibatches)) / len(minibatches)
            with costs.phase("training"):  # the caller's loop over these batches too
                batches = pack(minibatch, self._cfg.batch_tokens, self.packs_trees, mean_episodes, skipped)
                yield [replace(batch, episodes=episodes) for batch in batches]

    def new_and_old_logprobs(self, batch: Batch, prediction: Prediction | None = None) -> tuple[Tensor, Tensor]:
        """`logprobs`, and as constants those of the old policy. Until the first step, they are the same numbers.

        Pass the batch's `prediction` if you have it already, which saves a forward pass.
        """
        logprobs = token_logprobs(prediction or self.predict(batch), batch.targets)
        old = self._old
        old.is_used = True
        for turn, present in batch.by_turn(logprobs.detach().cpu()).items():
            if turn not in old.past_turns:
                old.logprobs[turn] = present
            elif turn not in old.logprobs:
                raise RuntimeError("The old policy is gone. Call `new_and_old_logprobs` from the first minibatch on.")
        return logprobs, batch.per_token(old.logprobs)

    @costs.phase("training")
    def backward(self, loss: Tensor, retain_graph: bool = False, **metrics: Tensor) -> None:
        """`loss` and any metrics are this batch's part of a minibatch mean: `Batch.token_mean` or `episode_mean`."""
        (loss * ranks.SIZE).backward(retain_graph=retain_graph)  # FSDP averages over ranks, but these parts add up
        for name, value in {"loss": loss, **metrics}.items():
            self._this_step[name] += value.item()

    @costs.phase("optimizer")
    def step(self) -> None:
        """Clip the gradient and step. If the loss or the gradient is not finite on any rank, all ranks skip it."""
        if self._old.turns:
            self._keep_old_policy()
        self.body.show_shards()  # the step would outdate any gathered copies
        norm = placement.whole(nn.utils.clip_grad_norm_(self.parameters.values(), self._cfg.max_grad_norm)).item()
        self._this_step["gradient_norm"] = norm / ranks.SIZE
        if all(ranks.gather(math.isfinite(self._this_step["loss"] + norm))):
            self.optimizer.step()
            self.version += 1
            self._steps += 1
            self._skips_in_a_row = 0
            for name, value in self._this_step.items():
                self._sums[name] += value
        else:
            self._skips += 1
            self._skips_in_a_row += 1
            print(f"Warning: the loss or the gradient is not finite, so rank {ranks.RANK} skips this step.", flush=True)
            if self._skips_in_a_row == _MOST_SKIPS:
                raise RunError(f"{_MOST_SKIPS} steps in a row were not finite. Check the loss, or lower --lr.")
        self.optimizer.zero_grad()
        self._this_step.clear()

    def take_gradient(self) -> dict[str, Tensor]:
        """In place of `step`: the gradient so far, sharded as `parameters` are. Nothing is learnt or logged."""
        gradient = {}
        for name, weight in self.parameters.items():
            gradient[name] = torch.zeros_like(weight) if weight.grad is None else weight.grad
        self.optimizer.zero_grad()
        self._this_step.clear()
        return gradient

    @torch.no_grad()
    def score_moved(self, episodes: list[Episode], direction: dict[str, Tensor], distance: float) -> dict[Turn, Tensor]:
        """`score` at `parameters` + distance * direction. A copy restores them, since subtracting would round."""
        saved = {name: weight.clone() for name, weight in self.parameters.items()}
        try:
            self.body.show_shards()  # the move would outdate any gathered copies
            for name, weight in self.parameters.items():
                weight.add_(direction[name], alpha=distance)
            return self.score(episodes)
        finally:  # an interrupted run saves these weights
            self.body.show_shards()
            for name, weight in self.parameters.items():
                weight.copy_(saved[name])

    def take_metrics(self) -> dict[str, Any]:
        """Means over the optimiser steps since the last call. This ends the update."""
        metrics = {"logprob_gap": self._logprob_gap, "loss": None}
        parts = ranks.gather(dict(self._sums))
        for name in self._sums:
            metrics[name] = sum(part[name] for part in parts) / self._steps
        metrics["optimizer_steps"] = self._steps
        metrics["skipped_steps"] = self._skips
        self._begin_update()
        return metrics

    def weights(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their Hugging Face names, one at a time, with any adapter merged in.

        By default they have the precision of the arithmetic, as a sampler needs them.
        """
        dtype = dtype or self.body.dtype
        self.body.show_shards()
        if self._cfg.lora_rank:
            for name, weight in lora.merged_weights(self.model):
                yield name, models.rounded(name, weight, dtype)
        else:
            for name, weight in self.model.named_parameters():
                yield name, placement.whole(weight.detach().to(dtype))  # rounded as in the trainer's own passes

    def _begin_update(self) -> None:
        self._old = _OldPolicy()
        self._sums: dict[str, float] = defaultdict(float)  # of the metrics, over the update's steps
        self._steps = 0
        self._skips = 0
        self._logprob_gap: float | None = None

    def _keep_old_policy(self) -> None:
        """The weights are about to change, so score the turns whose old log-probabilities are still to be asked for."""
        old = self._old
        known = _from_all_ranks(old.turns, old.logprobs)
        needed = [turn for turn in old.turns if old.is_used and turn not in old.skipped]
        if not needed:
            needed = [turn for turn in old.turns[:2] if turn.logprobs]  # only for `logprob_gap`
        known |= self.score([Episode("", turns=[turn for turn in needed if turn not in known])])
        old.logprobs.update(known)
        old.past_turns |= set(old.turns)
        old.turns = []

        gaps = [logprobs - torch.tensor(turn.logprobs) for turn, logprobs in known.items() if turn.logprobs]
        if gaps and self._logprob_gap is None:
            self._logprob_gap = torch.cat(gaps).abs().mean().item()

    def _prepare(self) -> None:
        self._make_trainable()
        if self._cfg.gradient_checkpointing:  # transformers' own switch works only in training mode
            for layer in self.model.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


@torch.no_grad()
def _tree_error(body: placement.Body, tokenizer: Any) -> float:
    """How far a tree's hidden states are from those of plain rows, relative to their size. Leaves our attention on.

    The turns are text, since on junk a model magnifies rounding. Of each turn the median token counts: rounding may
    send a few tokens to another expert, but a wrong mask or position moves them all.
    """
    rooms = ["kitchen", "garden", "attic", "garage", "cellar", "hall", "office", "shed"]
    things = ["key", "book", "cat", "letter", "cup", "lamp", "coat", "map"]
    stories = []
    for who in ("Ann", "Bob", "Eve", "Tom"):
        text = " ".join(f"{who} looked for the {thing} in the {room}." for room in rooms for thing in things)
        stories.append(tokenizer.encode(text, add_special_tokens=False))
    prompt = tokenizer.encode("Here is a story about a long search.\n")
    # In the tree's order: short replies, which share a masked call of attention, and last one that has its own.
    lengths = [16, 16, attention.LONG, attention.LONG]
    turns = [Turn(prompt, story[:length], []) for story, length in zip(sorted(stories), lengths, strict=True)]

    def hidden(tree: bool) -> dict[Turn, Tensor]:
        (batch,) = pack_here(turns, 10_000, tree)
        return batch.by_turn(body(batch.inputs).flatten(0, 1)[batch.positions].float())

    as_rows = hidden(tree=False)
    attention.use_packed_attention(body.model)
    as_tree = hidden(tree=True)
    errors = [((as_tree[turn] - as_rows[turn]).norm(dim=1) / as_rows[turn].norm(dim=1)).median() for turn in turns]
    return max(ranks.gather(torch.stack(errors).nan_to_num(math.inf).max().item()))


def _from_all_ranks(turns: list[Turn], own: Mapping[Turn, Tensor]) -> dict[Turn, Tensor]:
    """What any rank has for `turns`. Each rank has its own copies of the turns, so they travel as their numbers."""
    parts = ranks.gather({i: own[turn].float().numpy() for i, turn in enumerate(turns) if turn in own})
    return {turns[i]: torch.from_numpy(values) for part in parts for i, values in part.items()}
