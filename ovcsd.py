"""OVCSD: outcome-verified comparative self-distillation (Xia et al., arXiv:2607.27937).

When every rollout of a task fails with the same reward, GRPO has nothing to learn from. OVCSD goes back to a state that
several of those failures share, the *anchor*, and rolls out the *teacher* from there: the same weights, with skills in
the prompt. Only an attempt that succeeds, a *rescue*, is kept. At the step where it first diverges from m failures, a
*site*, its action is pushed up and theirs down, and its later steps, the *suffix*, are distilled. On action tokens
only, with rho = pi / pi_old under the prompt without skills:

    c(A)     = -min(rho * A, clip(rho, 0.8, 1.2) * A)
    L_grpo   = c((R - group mean) / (group std + 1e-6))         mean over tokens, then episodes, then tasks
    L_ref    = exp(x) - x - 1, x = log pi_ref - log pi          the same mean; pi_ref is the student before training
    L_div    = c(sqrt(m)) for the rescue, c(-1 / sqrt(m)) for each failure    mean over tokens, m + 1 turns, then sites
    L_suffix = KL(pi_old with skills || pi) after that step     mean over tokens, then sites
    L        = L_grpo + 0.01 * L_ref + L_div + 0.05 * L_suffix

That KL tells the teacher's 64 likeliest tokens apart, and lumps all others together as one more outcome.
The paper starts from an SFT model that has learned to read skills. Ours is trained on the environment's expert:

    python ovcsd.py
    torchrun --nproc_per_node 8 -m baselines.sft --student Qwen2.5-7B --skills true --history 4 --out runs/sft
    torchrun --nproc_per_node 8 ovcsd.py --student runs/sft

Details for a second reading, where the paper is silent or we depart from it:
- Prompts and skills are our own. Prompts keep the last 4 turns, as in the authors' verl recipe, and are never cut. An
  episode that exceeds --max_context counts as a failure. Everything is at --temperature.
- The action is what the environment reads from a reply outside its reasoning, and need not be in tags: `action_tokens`.
- The teacher goes on from the history of the anchor's first rollout that is in no site yet.
- `--without verification` takes the first attempt that replays as a rescue, even a failure, so it never retries.
- With a lower --minibatch_turns, the turns of a site can fall into neighbouring optimiser steps.
"""

import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean, mean, pstdev
from typing import Any, Literal

import torch
from torch import Tensor

from common import ranks
from common.episodes import Episode, Turn, flatten, turns_of
from common.logits import sampled_kl, top_k_kl
from common.packing import split_minibatches
from common.policy import Policy, Student
from common.privileged.skills import Skills
from common.rollouts import Branch, Player
from common.run import Result, Run, folder, main
from common.run.files import read_lines
from common.settings import OtherModels, Settings
from envs import Env, after_reasoning
from envs.mix import action_in


@dataclass
class Config(Settings):
    """GRPO, plus learning from verified rescues of groups in which every rollout failed."""

    updates: int = 100  # 0 only evaluates
    lr: float = 1e-6  # AdamW's learning rate, as in the authors' code
    tasks_per_update: int = 8  # over all ranks, as in the authors' code
    group_size: int = 8  # rollouts of each task, as in the authors' code
    max_new_tokens: int = 512  # in one reply, as the authors have for ALFWorld (768 for WebShop)
    history: int | Literal["all"] = 4  # earlier turns that a prompt keeps
    max_context: int = 4608  # an episode ends when its next prompt and a full reply would not fit
    minibatch_turns: int = 100_000  # about this many turns in an optimiser step; by default, one step an update
    clip: float = 0.2  # how far the probability ratio may move before its gradient stops
    reference_weight: float = 0.01  # of the KL to the student before training; 0 loads no copy of it

    skills: str | None = None  # a YAML or JSON file (default: the environment's own)
    skill_check_tasks: int = 64  # training tasks rolled out with and without skills, at the start; 0 checks nothing
    anchors: Literal["deepest", "random"] = "deepest"  # OVCSD's order, or an ablation
    max_anchor_depth: int | None = 10  # actions before an anchor; null for no limit
    attempts: int = 4  # the teacher's, at most, at one anchor
    root_attempts: int = 1  # the same at the start of the task
    divergence_weight: float = 1.0  # of L_div
    suffix_weight: float = 0.05  # of L_suffix
    top_k: int = 64  # the teacher's likeliest tokens that L_suffix tells apart
    without: Literal["divergence", "suffix", "verification"] | None = None  # an ablation
    tree_every: int = 10  # updates between prefix trees drawn in the run folder's trees/; 0 draws none
    epochs: int = 1  # passes over an update's episodes, all against the same old policy

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "clip", "reference_weight", "divergence_weight", "suffix_weight", "skill_check_tasks")
        self.at_least(0, "max_anchor_depth", "attempts", "root_attempts", "tree_every")
        self.at_least(1, "top_k", "epochs")

    def without_effect(self) -> dict[str, str]:
        unused = {}
        if self.without in ("divergence", "suffix"):
            unused[f"{self.without}_weight"] = f"--without {self.without} drops that loss."
        if self.without == "suffix" or not self.suffix_weight:
            unused["top_k"] = "there is no suffix loss."
        if self.attempts and (self.without == "verification" or self.max_anchor_depth == 0):
            unused["attempts"] = "no anchor below the root is tried twice."
        if not self.attempts:
            unused |= dict.fromkeys(["anchors", "max_anchor_depth"], "with --attempts 0, the root is the only anchor.")
        return super().without_effect() | unused

    def other_models(self) -> OtherModels:
        return [(self.student, "frozen")] if self.updates and self.reference_weight else []


LAPTOP = {  # replaces the defaults above if the student is one of the tiny models, or was trained from one
    "env": "chores",
    "tasks_per_update": 4,
    "max_new_tokens": 6,
    "history": "all",
    "max_context": 4096,
    "lr": 8e-4,
    "gradient_checkpointing": False,
    "parallel_episodes": 256,
    "eval_every": 10,
    "eval_samples": 8,
    "save_every": 50,
}

REWARD_SCALE = 10  # the authors' reward for a success

Path = tuple[tuple[str, str, str], ...]  # of an episode: an edge (observation, action, next observation) for each step
Node = Path  # in the tree: the path up to it. len(node) is its depth, node[:depth] an ancestor, and () the root


@dataclass
class Attempt:
    """One rollout of the teacher, from an anchor."""

    anchor: Node
    episode: Episode  # with skills in its prompts, and with the replayed turns
    accepted: bool  # this makes it a rescue, which is trained on only if it also has sites
    sites: dict[int, list[int]] = field(default_factory=dict)  # by step: the rollouts that first diverge from it there


@dataclass
class Site:
    """A step at which one rescue and m failures saw the same and acted differently."""

    rescue: Episode  # without skills in its prompts
    step: int
    failures: list[Episode]

    def compared_turns(self) -> list[list[Turn]]:
        """The rescue's turn at this step and each failure's, as parts for `mean_weights`."""
        return [[episode.turns[self.step]] for episode in (self.rescue, *self.failures)]

    def suffix(self) -> list[Turn]:
        return self.rescue.turns[self.step + 1 :]


# The prefix tree


def canon(text: str) -> str:
    """The canonical form in which texts are compared: lower case, with single spaces."""
    return " ".join(text.lower().split())


def action_of(env: Env, turn: Turn) -> str:
    """The command in a reply, outside its reasoning, or "" if it is unparseable."""
    answer = after_reasoning(turn.text)
    action = action_in(env, answer).strip() if answer else ""
    has_unclosed_tag = re.search("<think>|<action>", action, re.IGNORECASE)
    return "" if has_unclosed_tag else action


def path_of(env: Env, episode: Episode) -> Path:
    """An episode's edges, up to its first unparseable action."""
    edges = []
    observation = episode.opening  # the initial one
    for turn in episode.turns:
        action = action_of(env, turn)
        if not action:
            break
        edges.append((canon(observation), canon(action), canon(turn.observation)))
        observation = turn.observation
    return tuple(edges)


def prefix_tree(paths: list[Path], max_depth: int | None = None) -> dict[Node, list[int]]:
    """Each node's members: the rollouts that reach it, as indices into `paths`."""
    tree = defaultdict(list)
    for member, path in enumerate(paths):
        deepest = len(path) if max_depth is None else min(len(path), max_depth)
        for depth in range(deepest + 1):
            tree[path[:depth]].append(member)
    return tree


def eligible_nodes(paths: list[Path], max_depth: int | None) -> dict[Node, list[int]]:
    """The possible anchors: the root, and nodes that at least two rollouts reach and that all of those go on from."""
    eligible = {}
    for node, members in prefix_tree(paths, max_depth).items():
        is_root = len(node) == 0
        all_go_on = all(len(paths[member]) > len(node) for member in members)  # one that ended has no action to compare
        if is_root or (len(members) >= 2 and all_go_on):
            eligible[node] = members
    return eligible


def divergence(rescue: Path, failure: Path, depth: int) -> int | None:
    """The first step from `depth` on whose actions differ. None if the observations differ first, or a path ends."""
    for step in range(depth, min(len(rescue), len(failure))):
        rescue_observation, rescue_action, _ = rescue[step]
        failure_observation, failure_action, _ = failure[step]
        if rescue_observation != failure_observation:
            return None
        if rescue_action != failure_action:
            return step
    return None


# The search for rescues


def leaves(nodes: list[Node]) -> list[Node]:
    ancestors = {node[:depth] for node in nodes for depth in range(len(node))}
    return [node for node in nodes if node not in ancestors]


def deepest_first(nodes: list[Node], failed: set[Node]) -> Iterator[Node]:
    """The anchors to try: the leaves, and the nearest ancestor of each anchor that the caller adds to `failed`."""
    queue = set(leaves(nodes))
    while queue:
        anchor = max(sorted(queue), key=len)  # sorted, so that ties do not depend on the order of a set
        queue.remove(anchor)
        yield anchor
        if anchor in failed:
            ancestors = [anchor[:depth] for depth in range(len(anchor)) if anchor[:depth] in nodes]
            queue.update(ancestors[-1:])  # the root has none


def at_random(nodes: list[Node], failed: set[Node], draw: random.Random) -> Iterator[Node]:
    """An ablation: as many anchors at the start and after a failure as `deepest_first`, but drawn from all nodes."""
    queue = draw.sample(nodes, len(leaves(nodes)))
    spare = [node for node in nodes if node not in queue]
    while queue:
        anchor = draw.choice(sorted(queue))
        queue.remove(anchor)
        yield anchor
        if anchor in failed and spare:
            queue.append(spare.pop(draw.randrange(len(spare))))


def search(
    cfg: Config, env: Env, group: list[Episode], skills: str, draw: random.Random
) -> Generator[Branch, Episode, list[Attempt]]:
    """Look for rescues of one failed group. Try the deepest anchor first, and after a failure back up to its ancestor.

    A deep anchor leaves the teacher little to do, but may lie after the mistake. Say that the failures took the
    actions abcx, abcy and abdx, and the teacher fails from abc. It then tries from ab, and succeeds with abdpq. That
    rescue parts from the first two failures at step 2 (counting from 0) and from the third at step 3: two sites.

    Read `episode = yield Branch(...)` as a call that rolls out the teacher: `player.explore` answers each yield, and so
    runs the searches of all groups side by side. `draw` is only for the ablation `--anchors random`.
    """
    paths = [path_of(env, episode) for episode in group]
    members_of = eligible_nodes(paths, cfg.max_anchor_depth)  # each possible anchor, and the rollouts that reach it
    nodes = sorted(members_of)
    failed: set[Node] = set()  # the anchors from which the teacher found no rescue
    in_a_site: set[int] = set()  # rollouts; each is in at most one
    attempts: list[Attempt] = []
    for anchor in deepest_first(nodes, failed) if cfg.anchors == "deepest" else at_random(nodes, failed, draw):
        # 1. Pass over an anchor if too few of its rollouts still need a rescue.
        is_root = len(anchor) == 0
        members = [member for member in members_of[anchor] if member not in in_a_site]
        if len(members) < (1 if is_root else 2):
            continue

        # 2. Replay one member's actions up to the anchor, and let the teacher go on, until it succeeds.
        accepted = False
        for _ in range(cfg.root_attempts if is_root else cfg.attempts):
            episode = yield Branch(group[members[0]], depth=len(anchor), hint=skills, canonical=canon)
            replayed = episode.ending not in ("replay_failed", "fault")  # "fault" is an environment error
            accepted = replayed and (episode.success or cfg.without == "verification")
            attempts.append(Attempt(anchor, episode, accepted))
            if accepted or not replayed:
                break
        if not accepted:
            failed.add(anchor)
            continue

        # 3. The members that diverge from the rescue at the same step form a site.
        rescue_path = path_of(env, episode)
        for member in members:
            step = divergence(rescue_path, paths[member], len(anchor))
            if step is not None:
                attempts[-1].sites.setdefault(step, []).append(member)
                in_a_site.add(member)
    return attempts


def attempt_rescues(
    cfg: Config, player: Player, groups: list[list[Episode]], skills: Callable[[str], str], update: int
) -> dict[int, list[Attempt]]:
    """The attempts for each group that GRPO cannot learn from, by its index in `groups`."""
    searches = {}
    for index, group in enumerate(groups):
        # Where rewards differ, L_grpo pushes the better failures up, and L_div would push them down.
        is_flat = pstdev(REWARD_SCALE * episode.reward for episode in group) <= 1e-8
        if is_flat and not any(episode.success for episode in group):
            draw = random.Random(f"{cfg.seed}/{update}/{index}")
            searches[index] = search(cfg, player.pool.env, group, skills(group[0].task), draw)
    attempts = player.explore(list(searches.values()), update)
    return dict(zip(searches, attempts, strict=True))


def collect_sites(
    player: Player, groups: list[list[Episode]], attempts: dict[int, list[Attempt]]
) -> tuple[list[Episode], list[Site]]:
    """The episodes to train on, which are each group followed by its rescues, and the sites."""
    episodes: list[Episode] = []
    sites: list[Site] = []
    for index, group in enumerate(groups):
        episodes += group
        for attempt in attempts.get(index, []):
            if attempt.sites:
                rescue = player.retell(attempt.episode)  # the same replies, after prompts without skills
                episodes.append(rescue)
                for step, members in attempt.sites.items():
                    sites.append(Site(rescue, step, [group[member] for member in members]))
    return episodes, sites


# Which tokens are trained


def action_masks(player: Player, turns: list[Turn]) -> dict[Turn, Tensor]:
    """`action_tokens` of every turn. Decoding is slow, so the ranks share the work."""
    own = [action_tokens(player, turn).numpy() for turn in ranks.share(turns)]  # arrays pickle faster than tensors
    masks = chain.from_iterable(ranks.gather(own))
    return {turn: torch.from_numpy(mask) for turn, mask in zip(turns, masks, strict=True)}


def action_tokens(player: Player, turn: Turn) -> Tensor:
    """A mask: 1 for the tokens that spell the action and 0 for the reasoning, as (the reply's tokens,)."""
    mask = torch.zeros(len(turn.reply))
    action = action_of(player.pool.env, turn)
    if action:
        start, end = _span_of(turn.text.rstrip(), action)
        tokens = player.chat.tokens_of(turn.reply, start, end)
        ends_the_reply = end == len(turn.text.rstrip())  # the stop token then belongs to the action
        mask[tokens.start : None if ends_the_reply else tokens.stop] = 1
    return mask


def _span_of(reply: str, action: str) -> tuple[int, int]:
    """The characters that gave the action: the last that spell it outside the reasoning, in action tags if any are.

    If none do, since the environment rewrote it, they are what is in action tags, or else all after the reasoning.
    """
    answer = after_reasoning(reply)
    tagged = re.findall(r"(?is)<action>\s*(.+?)\s*</action>", answer)
    lines = answer.split("\n")  # reasoning may interrupt the answer, and the reply then spells only its last lines
    for text in [action, *tagged[-1:], *("\n".join(lines[first:]) for first in range(len(lines)))]:
        starts = [match.start() for match in re.finditer(re.escape(text), reply)]
        in_tags = [start for start in starts if reply[:start].rstrip().lower().endswith("<action>")]
        for start in reversed(starts + in_tags):
            # To learn if `start` lies outside the reasoning, put a mark there and see if it survives the removal.
            if "@mark@" in after_reasoning(reply[:start] + "@mark@" + reply[start:]):
                return start, start + len(text)
    return 0, len(reply)


# The loss


def mean_weights(items: list[list[list[Turn]]], masks: dict[Turn, Tensor]) -> dict[Turn, float]:
    """Turn a nested mean into a weighted sum over action tokens, which micro-batches and ranks can then split.

    The mean is over the action tokens of a *part* (some turns), then over an *item's* parts, then over the items:

                        an item     its parts
        L_grpo, L_ref   a group     its episodes
        L_div           a site      the m + 1 turns at its step
        L_suffix        a site      only one: the rescue's turns after that step

    So with 2 groups of 8 episodes, each of an episode's 5 action tokens weighs 1 / (5 * 8 * 2). The result has that
    weight by turn, and 0 for any other turn. Parts and items that have no action token are left out.
    """
    counts = {turn: int(mask.sum()) for turn, mask in masks.items()}
    items = [[part for part in item if any(counts[turn] for turn in part)] for item in items]
    items = [item for item in items if item]
    weights: dict[Turn, float] = defaultdict(float)
    for item in items:
        for part in item:
            tokens = sum(counts[turn] for turn in part)
            for turn in part:
                weights[turn] += 1 / (tokens * len(item) * len(items))  # +=, as the suffixes of a rescue can overlap
    return weights


def group_advantages(groups: list[list[Episode]]) -> dict[Turn, float]:
    """Every turn gets its episode's advantage. Rescues never join a group, so their turns get 0."""
    advantages: dict[Turn, float] = defaultdict(float)
    for group in groups:
        rewards = [REWARD_SCALE * episode.reward for episode in group]
        centre, spread = mean(rewards), pstdev(rewards)
        for episode, reward in zip(group, rewards, strict=True):
            advantages |= dict.fromkeys(episode.turns, (reward - centre) / (spread + 1e-6))
    return advantages


def comparative_advantages(sites: list[Site]) -> dict[Turn, float]:
    """The z-scores of one success and m failures, at the step where they diverge. Any other turn gets 0."""
    advantages: dict[Turn, float] = defaultdict(float)
    for site in sites:
        m = len(site.failures)
        advantages[site.rescue.turns[site.step]] = m**0.5
        for failure in site.failures:
            advantages[failure.turns[site.step]] = -(m**-0.5)
    return advantages


def clipped_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """c(A). All tensors are (reply tokens,)."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def learn(
    cfg: Config,
    student: Student,
    reference: Policy | None,
    player: Player,
    skills: Skills,
    groups: list[list[Episode]],
    attempts: dict[int, list[Attempt]],
) -> None:
    """One update's optimiser steps, on the rollouts and their rescues."""
    episodes, sites = collect_sites(player, groups, attempts)
    masks = action_masks(player, turns_of(episodes))  # 1 on a reply's action tokens, and 0 on its reasoning
    grpo_advantages = group_advantages(groups)
    div_advantages = comparative_advantages(sites)
    grpo_weights = mean_weights([[episode.turns for episode in group] for group in groups], masks)
    div_weights = mean_weights([site.compared_turns() for site in sites if cfg.without != "divergence"], masks)
    suffix_weights = mean_weights([[site.suffix()] for site in sites if cfg.without != "suffix"], masks)

    # Both targets are fixed before the first step, for all epochs: the teacher is pi_old with skills.
    rescues = [site.rescue for site in sites]
    teacher_turn = student.view(rescues, [skills(rescue.task) for rescue in rescues])  # a turn -> it, with skills
    suffix_masks = {teacher_turn[turn]: masks[turn] for turn in masks if suffix_weights[turn] > 0}
    teacher_top_k = student.top_k(suffix_masks, cfg.top_k)
    reference_logprobs = reference.score(episodes) if reference else {}

    # A step's tokens hold only a share of the update's weights. This makes up for it, so that the steps average to L.
    steps_per_epoch = len(split_minibatches(episodes, cfg.minibatch_turns))

    for minibatch in student.minibatches(episodes, epochs=cfg.epochs):
        for batch in minibatch:
            prediction = student.predict(batch)
            # pi_old is computed here, by the weights before the first step. So a rescue needs none from the sampler.
            logprobs, old_logprobs = student.new_and_old_logprobs(batch, prediction)  # (reply tokens,)
            ratio = (logprobs - old_logprobs).exp()

            # Each term's weights, as (reply tokens,). They are 0 outside the term, so `w @ values` is its mean.
            is_action = batch.per_token(masks)
            w_grpo = steps_per_epoch * is_action * batch.per_token(grpo_weights)
            w_div = steps_per_epoch * is_action * batch.per_token(div_weights)
            w_suffix = steps_per_epoch * is_action * batch.per_token(suffix_weights)

            l_grpo = w_grpo @ clipped_loss(ratio, batch.per_token(grpo_advantages), cfg.clip)
            l_ref = logprobs.new_zeros(())
            if reference:
                in_ref = w_grpo > 0  # elsewhere the exponential may overflow, and 0 * inf is no 0
                l_ref = w_grpo[in_ref] @ sampled_kl(logprobs[in_ref], batch.per_token(reference_logprobs)[in_ref])
            l_div = w_div @ clipped_loss(ratio, batch.per_token(div_advantages), cfg.clip)
            # A turn's target has a row for each action token, so end to end they line up with `in_suffix`.
            in_suffix = w_suffix > 0
            targets = [teacher_top_k[teacher_turn[turn]] for turn in batch.turns if suffix_weights[turn] > 0]
            l_suffix = w_suffix[in_suffix] @ top_k_kl(targets, prediction.at(in_suffix))
            loss = l_grpo + cfg.reference_weight * l_ref + cfg.divergence_weight * l_div + cfg.suffix_weight * l_suffix

            clipped = (ratio - 1).abs() > cfg.clip
            student.backward(loss, clip_fraction=w_grpo @ clipped.float(), reference_kl=l_ref, suffix_kl=l_suffix)
        student.step()


def train(cfg: Config) -> Result:
    with Run(cfg, __file__) as run:
        skills = Skills(run, cfg.skills)
        student, player = run.load()
        reference = run.reference() if cfg.updates and cfg.reference_weight else None
        skill_metrics = skills.check(player, cfg.skill_check_tasks)

        for update in run.updates():  # resumes, evaluates without skills, saves, draws the progress bar
            groups = player.play(run.tasks(update), cfg.group_size, update)
            attempts = attempt_rescues(cfg, player, groups, skills, update)
            trained = [attempt.episode for attempt in chain(*attempts.values()) if attempt.sites]
            if trained:  # draw one in report.html, with the teacher-student log-ratio of each token
                run.show(player.retell(trained[0]), student, hint=skills(trained[0].task), label="rescue")
            learn(cfg, student, reference, player, skills, groups, attempts)

            if attempts and cfg.tree_every and (update - 1) % cfg.tree_every == 0:
                save_tree(run, update, groups, attempts)
            episodes = flatten(groups)
            run.log(episodes, **search_metrics(episodes, attempts))
        return run.finish(**skill_metrics, **_shares_of_steps(run))


# The method ends here. The rest is metrics and reports, and can be skipped.


def search_metrics(episodes: list[Episode], attempts: dict[int, list[Attempt]]) -> dict[str, Any]:
    """One update's counts. docs/ovcsd.md explains each."""
    tried = list(chain(*attempts.values()))
    student_steps = len(turns_of(episodes))
    replayed_steps = sum(len(attempt.episode.turns[: len(attempt.anchor)]) for attempt in tried)
    teacher_steps = sum(len(attempt.episode.turns[len(attempt.anchor) :]) for attempt in tried)
    depths = [len(attempt.anchor) for attempt in tried if attempt.accepted]
    return {
        "env_steps": student_steps + teacher_steps + replayed_steps,
        "all_fail_groups": len(attempts),
        "attempts": len(tried),
        "rescues": sum(attempt.episode.success for attempt in tried),  # only true ones, even --without verification
        "sites": sum(len(attempt.sites) for attempt in tried),
        "anchor_depth": fmean(depths) if depths else None,
        "failed_replays": sum(attempt.episode.ending == "replay_failed" for attempt in tried),
        "teacher_overflows": sum(attempt.episode.ending == "context_limit" for attempt in tried),
        "teacher_steps": teacher_steps,
        "replayed_steps": replayed_steps,
        "privileged_share": teacher_steps / max(student_steps + teacher_steps, 1),
    }


def _shares_of_steps(run: Run) -> dict[str, float]:
    """Of the whole run. They are read from the log, which also has the updates from before a resume."""
    log = read_lines(run.folder / "metrics.jsonl")
    teacher_steps = sum(line["teacher_steps"] for line in log)
    replayed_steps = sum(line["replayed_steps"] for line in log)
    env_steps = sum(line["env_steps"] for line in log)
    return {
        "privileged_share": teacher_steps / max(env_steps - replayed_steps, 1),
        "replayed_share": replayed_steps / max(env_steps, 1),
    }


def draw_tree(env: Env, group: list[Episode], attempts: list[Attempt]) -> str:
    """A line a step. A failure is followed for one step after it leaves all others, and a rescue to its end."""
    endings = {"replay_failed": "replay failed", "context_limit": "out of context", "fault": "environment error"}
    marks = defaultdict(list)  # beside a node: the attempts that began there, and its advantage at a site
    for number, attempt in enumerate(attempts, 1):
        outcome = "success" if attempt.episode.success else endings.get(attempt.episode.ending, "failure")
        marks[attempt.anchor].append(f"ANCHOR of attempt {number}: {outcome}")
        for step, members in attempt.sites.items():
            failures = [group[member] for member in members]
            advantages = comparative_advantages([Site(attempt.episode, step, failures)])
            by_node = {path_of(env, e)[: step + 1]: advantages[e.turns[step]] for e in [attempt.episode, *failures]}
            for node, advantage in by_node.items():
                marks[node].append(f"DIVERGENCE {advantage:+.2f}")

    rescues = [attempt.episode for attempt in attempts if attempt.accepted]
    tree = prefix_tree([path_of(env, episode) for episode in group + rescues])
    lines = []
    for node, members in sorted(tree.items()):
        names = [str(member) for member in members if member < len(group)]
        if members[-1] >= len(group):
            names.append("teacher")
        elif len(tree[node[:-1]]) == 1:  # no other rollout reached its parent
            continue
        texts = node[-1][1:] if node else [group[0].task]  # an action, and the observation after it
        label = " -> ".join(json.dumps(text[:60], ensure_ascii=False) for text in texts)
        lines.append("  ".join(["|  " * len(node) + label, f"[{' '.join(names)}]", *marks[node]]))
    return "\n".join(lines) + "\n"


def save_tree(run: Run, update: int, groups: list[list[Episode]], attempts: dict[int, list[Attempt]]) -> None:
    """Draw the update's longest search, of those that found a site if any did."""
    with_sites = [index for index in attempts if any(attempt.sites for attempt in attempts[index])]
    chosen = max(with_sites or attempts, key=lambda index: len(attempts[index]))
    tree = draw_tree(run.env, groups[chosen], attempts[chosen])
    (run.folder / "trees").mkdir(exist_ok=True)
    folder.write(run.folder / "trees" / f"update-{update}.txt", tree)
    caption = f"Of update {update}. Each line is a step, with the rollouts that took it in brackets."
    run.picture("The first tree" if update == 1 else "The latest tree", caption, text=tree)


if __name__ == "__main__":
    main(train, Config, LAPTOP)
