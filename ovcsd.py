"""OVCSD: outcome-verified comparative self-distillation (Xia et al., arXiv:2607.27937).

When every rollout of a task fails, GRPO has nothing to learn from. OVCSD goes back to a state that several of those
failures share, the *anchor*, and lets the *teacher* play on from there: the same weights, with skills in the prompt.
Only an attempt that wins is kept. Where it first parts from m failures, its action is pushed up and theirs down, and
its later steps are distilled. On action tokens only, with rho = pi / pi_old under the prompt without skills:

    c(A)     = -min(rho * A, clip(rho, 0.8, 1.2) * A)
    L_grpo   = c((R - group mean) / (group std + 1e-6))         mean over tokens, then episodes, then tasks
    L_ref    = exp(x) - x - 1, x = log pi_ref - log pi          the same mean; pi_ref is the student before training
    L_div    = c(sqrt(m)) for the teacher, c(-1 / sqrt(m)) for each failure      over tokens, then rows, then sites
    L_suffix = KL(pi_old with skills || pi) after that step     on the top 64 and a bucket; over tokens, then sites
    L        = L_grpo + 0.01 * L_ref + L_div + 0.05 * L_suffix

Where the paper is silent or we depart from it:
- Prompts and skills are our own. Prompts keep the last 4 turns, as in the authors' verl recipe, and are never cut. An
  episode that outgrows --max_context has finished, as a loss.
- The action is what the environment reads from a reply, which need not be in tags. If it ends the reply, the stop
  token belongs to it. It is unparseable if it is empty or holds an unclosed tag. If the environment rewrites it, so
  that the reply does not spell it, the whole reply is trained, and the run warns.
- An attempt's history is that of the anchor's first uncovered rollout. Everything is at --temperature.
- `--without verification` takes the first attempt that replays, won or lost, so it neither retries nor backs up.
- With a lower --minibatch_turns, the rows of a site can fall into neighbouring optimiser steps.
- `--anchors random` draws from all eligible nodes, as many at the start and after a failure as `deepest` queues.

The paper starts from a clone that has learned to read skills. Ours clones the environment's expert:

    python ovcsd.py
    torchrun --nproc_per_node 8 -m baselines.sft --student Qwen2.5-7B --skills true --history 4 --out runs/clone
    torchrun --nproc_per_node 8 ovcsd.py --student runs/clone
"""

import json
import random
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from statistics import fmean, mean, pstdev
from typing import Any, Literal

import torch
from torch import Tensor

from common.episodes import Episode, Turn, flatten, turns_of
from common.logits import sampled_kl, top_k_kl
from common.packing import split_minibatches
from common.policy import Policy, Student
from common.privileged.skills import Skills
from common.rollouts import Branch, Player
from common.run import Run, folder, main
from common.settings import Settings
from envs import Env


@dataclass
class Config(Settings):
    """GRPO, plus learning from verified rescues of groups in which every rollout failed."""

    updates: int = 100  # 0 only evaluates
    tasks_per_update: int = 8  # over all ranks
    history: int | Literal["all"] = 4  # earlier turns that a prompt keeps
    max_context: int = 4608  # an episode ends when its next prompt and a full reply would not fit
    minibatch_turns: int = 100_000  # about this many turns in an optimiser step; the paper takes one step an update
    clip: float = 0.2  # how far the probability ratio may move before its gradient stops
    reference_weight: float = 0.01  # of the KL to the student before training; 0 loads no copy of it

    skills: str | None = None  # a YAML or JSON file (default: the environment's own)
    skill_check_tasks: int = 64  # training tasks played with skills and without, at the start; 0 checks nothing
    anchors: Literal["deepest", "random"] = "deepest"  # OVCSD's order, or an ablation
    max_anchor_depth: int | None = 10  # actions before an anchor; null for no limit
    attempts: int = 4  # the teacher's, at most, at one anchor
    root_attempts: int = 1  # the same at the start of the task
    divergence_weight: float = 1.0  # of L_div
    suffix_weight: float = 0.05  # of L_suffix
    top_k: int = 64  # the teacher's likeliest tokens that L_suffix tells apart
    without: Literal["divergence", "suffix", "verification"] | None = None  # an ablation
    tree_every: int = 10  # updates between prefix trees drawn in the run folder's trees/; 0 draws none

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "clip", "reference_weight", "divergence_weight", "suffix_weight", "skill_check_tasks")
        self.at_least(0, "max_anchor_depth", "attempts", "root_attempts", "tree_every")
        self.at_least(1, "top_k")


LAPTOP = {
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

Node = tuple[tuple[str, str, str], ...]  # (observation, action, next observation) for each step from the start
Weights = dict[Turn, float]  # what each action token of a turn counts in a mean; 0 for a turn that is not in it


@dataclass
class Attempt:
    """One try of the teacher's."""

    anchor: Node
    episode: Episode  # with skills in its prompts, and with the replayed turns
    accepted: bool
    sites: dict[int, list[int]] = field(default_factory=dict)  # by step: the rollouts that first part from it there


@dataclass
class Site:
    """A step at which one rescue and m failures saw the same and acted differently."""

    rescue: Episode  # without skills in its prompts
    step: int
    failures: list[Episode]


# The prefix tree


def canon(text: str) -> str:
    return " ".join(text.lower().split())


def action_of(env: Env, turn: Turn) -> str:
    """The command in a reply, or "" if it is unparseable."""
    action = env.parse(turn.text).strip()
    return "" if re.search("<think>|<action>", action, re.IGNORECASE) else action


def path_of(env: Env, episode: Episode) -> Node:
    """An episode's edges, up to its first unparseable action."""
    edges, observation = [], episode.opening
    for turn in episode.turns:
        if not (action := action_of(env, turn)):
            break
        edges.append((canon(observation), canon(action), canon(turn.observation)))
        observation = turn.observation
    return tuple(edges)


def prefix_tree(paths: list[Node], max_depth: int | None = None) -> dict[Node, list[int]]:
    """Each node's members: the rollouts that reach it."""
    tree = defaultdict(list)
    for member, path in enumerate(paths):
        for depth in range(len(path[:max_depth]) + 1):
            tree[path[:depth]].append(member)
    return tree


def eligible_nodes(paths: list[Node], max_depth: int | None) -> dict[Node, list[int]]:
    """The root, and the nodes that at least two rollouts reach and that all their members go on from."""
    return {
        node: members
        for node, members in prefix_tree(paths, max_depth).items()
        if not node or (len(members) >= 2 and all(len(paths[member]) > len(node) for member in members))
    }


def divergence(rescue: Node, failure: Node, depth: int) -> int | None:
    """The first step from `depth` on with equal observations and different actions, unless the two part otherwise."""
    for step in range(depth, min(len(rescue), len(failure))):
        if rescue[step][0] != failure[step][0]:
            return None
        if rescue[step][1] != failure[step][1]:
            return step
    return None


# The search for rescues


def search(
    cfg: Config, env: Env, group: list[Episode], skills: str, draw: random.Random
) -> Generator[Branch, Episode, list[Attempt]]:
    """Deepest-first backtracking in one failed group. Each `yield` has the teacher play once."""
    paths = [path_of(env, episode) for episode in group]
    nodes = eligible_nodes(paths, cfg.max_anchor_depth)
    queue = nodes.keys() - {node[:depth] for node in nodes for depth in range(len(node))}  # no eligible descendant
    if cfg.anchors == "random":
        queue = set(draw.sample(sorted(nodes), len(queue)))
    untried, covered, attempts = set(nodes), set[int](), []
    while queue:
        deepest = min(queue, key=lambda node: (-len(node), node))
        anchor = deepest if cfg.anchors == "deepest" else draw.choice(sorted(queue))
        queue.remove(anchor)
        untried.remove(anchor)
        members = [member for member in nodes[anchor] if member not in covered]
        if len(members) < (2 if anchor else 1):
            continue

        accepted = False
        for _ in range(cfg.attempts if anchor else cfg.root_attempts):
            episode = yield Branch(group[members[0]], len(anchor), skills, canon)
            replayed = episode.ending not in ("replay_failed", "fault")
            accepted = replayed and (episode.success or cfg.without == "verification")
            attempts.append(Attempt(anchor, episode, accepted))
            if accepted or not replayed:
                break

        if accepted:
            rescue = path_of(env, episode)
            for member in members:
                if (step := divergence(rescue, paths[member], len(anchor))) is not None:
                    attempts[-1].sites.setdefault(step, []).append(member)
                    covered.add(member)
        elif cfg.anchors == "deepest":
            if ancestors := [anchor[:depth] for depth in range(len(anchor)) if anchor[:depth] in untried]:
                queue.add(ancestors[-1])
        elif others := sorted(untried - queue):
            queue.add(draw.choice(others))
    return attempts


def attempt_rescues(
    cfg: Config, player: Player, groups: list[list[Episode]], skills: Callable[[str], str], update: int
) -> dict[int, list[Attempt]]:
    """By its place in `groups`, the attempts for each group without a win. All groups are searched at once."""
    searches = {
        g: search(cfg, player.pool.env, group, skills(group[0].task), random.Random(f"{cfg.seed}/{update}/{g}"))
        for g, group in enumerate(groups)
        if not any(episode.success for episode in group)
    }
    return dict(zip(searches, player.explore(list(searches.values()), update), strict=True))


# The loss


def action_tokens(player: Player, turn: Turn) -> Tensor:
    """1 for the tokens that spell the action and 0 for the reasoning, as (the reply's tokens,)."""
    mask = torch.zeros(len(turn.reply))
    if action := action_of(player.pool.env, turn):
        text = turn.text.rstrip()
        tagged = [found.start(1) for found in re.finditer(rf"(?i:<action>)\s*({re.escape(action)})", text)]
        start = tagged[-1] if tagged else text.rfind(action)
        if start < 0:
            warnings.warn("The environment's `parse` rewrites actions, so whole replies are trained.", stacklevel=1)
            return mask + 1
        tokens = player.chat.tokens_of(turn.reply, start, start + len(action))
        mask[tokens.start : None if start + len(action) == len(text) else tokens.stop] = 1
    return mask


def mean_weights(items: list[list[list[Turn]]], masks: dict[Turn, Tensor]) -> Weights:
    """For a mean over the action tokens of each part (some turns), then over an item's parts, then over the items.

    Parts and items that have no action token are left out.
    """
    counted = [[(part, sum(int(masks[turn].sum()) for turn in part)) for part in item] for item in items]
    counted = [kept for item in counted if (kept := [(part, tokens) for part, tokens in item if tokens])]
    weights: Weights = defaultdict(float)
    for item in counted:
        for part, tokens in item:
            for turn in part:
                weights[turn] += 1 / (tokens * len(item) * len(counted))
    return weights


def group_advantages(groups: list[list[Episode]]) -> dict[Turn, float]:
    """Every turn gets its episode's advantage. Rescues never join a group."""
    advantages: dict[Turn, float] = defaultdict(float)
    for group in groups:
        rewards = [10.0 * episode.success for episode in group]
        centre, spread = mean(rewards), pstdev(rewards)
        for episode, reward in zip(group, rewards, strict=True):
            advantages |= dict.fromkeys(episode.turns, (reward - centre) / (spread + 1e-6))
    return advantages


def comparative_advantages(sites: list[Site]) -> dict[Turn, float]:
    """The z-scores of one win and m losses, at the step where they part."""
    advantages: dict[Turn, float] = defaultdict(float)
    for site in sites:
        m = len(site.failures)
        advantages[site.rescue.turns[site.step]] = m**0.5
        advantages |= {failure.turns[site.step]: -(m**-0.5) for failure in site.failures}
    return advantages


def weights_at_sites(sites: list[Site], masks: dict[Turn, Tensor]) -> Weights:
    return mean_weights([[[e.turns[site.step]] for e in (site.rescue, *site.failures)] for site in sites], masks)


def weights_after_sites(sites: list[Site], masks: dict[Turn, Tensor]) -> Weights:
    return mean_weights([[site.rescue.turns[site.step + 1 :]] for site in sites], masks)


def clipped_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """c(A). All tensors are (reply tokens,)."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def collect_sites(
    player: Player, groups: list[list[Episode]], attempts: dict[int, list[Attempt]]
) -> tuple[list[Episode], list[Site], dict[Turn, Turn]]:
    """Each group followed by its rescues, the sites, and for each turn of a rescue the same turn with skills."""
    episodes, sites, with_skills = [], [], dict[Turn, Turn]()
    for g, group in enumerate(groups):
        episodes += group
        for attempt in (attempt for attempt in attempts.get(g, []) if attempt.sites):
            episodes.append(rescue := player.retell(attempt.episode))  # without skills
            with_skills |= zip(rescue.turns, attempt.episode.turns, strict=True)
            sites += [Site(rescue, step, [group[m] for m in members]) for step, members in attempt.sites.items()]
    return episodes, sites, with_skills


def learn(
    cfg: Config,
    student: Student,
    reference: Policy | None,
    player: Player,
    groups: list[list[Episode]],
    attempts: dict[int, list[Attempt]],
) -> None:
    """One pass over the rollouts and their rescues."""
    episodes, sites, with_skills = collect_sites(player, groups, attempts)
    masks = {turn: action_tokens(player, turn) for turn in turns_of(episodes)}
    grpo_advantages, div_advantages = group_advantages(groups), comparative_advantages(sites)
    grpo_weights = mean_weights([[episode.turns for episode in group] for group in groups], masks)
    div_weights = weights_at_sites([] if cfg.without == "divergence" else sites, masks)
    suffix_weights = weights_after_sites([] if cfg.without == "suffix" else sites, masks)

    # Both targets are fixed before the first step. A turn that counts in no term is not computed.
    taught = student.top_k({with_skills[turn]: masks[turn] for turn in masks if suffix_weights[turn]}, cfg.top_k)
    reference_logprobs: dict[Turn, Any] = defaultdict(float, reference.score(flatten(groups)) if reference else {})
    counts = {
        turn: bool(
            (grpo_weights[turn] and (reference or grpo_advantages[turn])) or div_weights[turn] or suffix_weights[turn]
        )
        for turn in masks
    }

    steps = len(split_minibatches(episodes, cfg.minibatch_turns))  # the steps' losses have the mean L
    for minibatch in student.minibatches(episodes, counts):
        for batch in minibatch:
            prediction = student.predict(batch)
            logprobs, old_logprobs = student.new_and_old_logprobs(batch, prediction)  # (reply tokens,), as all below
            ratio, scale = (logprobs - old_logprobs).exp(), steps * batch.per_token(masks)
            w_grpo, w_div, w_suffix = (scale * batch.per_token(w) for w in (grpo_weights, div_weights, suffix_weights))
            in_ref, in_suffix = (w_grpo > 0) & (reference is not None), w_suffix > 0
            targets = [taught[with_skills[turn]] for turn in batch.turns if suffix_weights[turn]]

            l_grpo = w_grpo @ clipped_loss(ratio, batch.per_token(grpo_advantages), cfg.clip)
            l_ref = w_grpo[in_ref] @ sampled_kl(logprobs[in_ref], batch.per_token(reference_logprobs)[in_ref])
            l_div = w_div @ clipped_loss(ratio, batch.per_token(div_advantages), cfg.clip)
            l_suffix = w_suffix[in_suffix] @ top_k_kl(targets, prediction.at(in_suffix))
            loss = l_grpo + cfg.reference_weight * l_ref + cfg.divergence_weight * l_div + cfg.suffix_weight * l_suffix

            clipped = w_grpo @ ((ratio - 1).abs() > cfg.clip).float()
            student.backward(loss, clip_fraction=clipped, reference_kl=l_ref, suffix_kl=l_suffix)
        student.step()


# What a person looks at


def search_metrics(episodes: list[Episode], attempts: dict[int, list[Attempt]]) -> dict[str, Any]:
    tried = [attempt for group in attempts.values() for attempt in group]
    own, replayed = len(turns_of(episodes)), sum(len(attempt.episode.turns[: len(attempt.anchor)]) for attempt in tried)
    privileged = sum(len(attempt.episode.turns) for attempt in tried) - replayed
    depths = [len(attempt.anchor) for attempt in tried if attempt.accepted]
    return {
        "env_steps": own + privileged + replayed,
        "all_fail_groups": len(attempts),
        "attempts": len(tried),
        "rescues": sum(attempt.episode.success for attempt in tried),
        "sites": sum(len(attempt.sites) for attempt in tried),
        "anchor_depth": fmean(depths) if depths else None,
        "failed_replays": sum(attempt.episode.ending == "replay_failed" for attempt in tried),
        "teacher_overflows": sum(attempt.episode.ending == "context_limit" for attempt in tried),
        "teacher_steps": privileged,
        "replayed_steps": replayed,
        "privileged_share": privileged / max(own + privileged, 1),
    }


def draw_tree(env: Env, group: list[Episode], attempts: list[Attempt]) -> str:
    """A line a step. A failure is followed for one step after it leaves all others, and a rescue to its end."""
    accepted = [attempt for attempt in attempts if attempt.accepted]
    paths = [path_of(env, episode) for episode in (*group, *(attempt.episode for attempt in accepted))]
    marks = defaultdict(list)
    for number, attempt in enumerate(attempts, 1):
        endings = {"replay_failed": "replay failed", "context_limit": "out of context", "fault": "fault"}
        outcome = endings.get(attempt.episode.ending, "lost")
        marks[attempt.anchor].append(f"ANCHOR of attempt {number}: {'won' if attempt.episode.success else outcome}")
    for attempt, rescue in zip(accepted, paths[len(group) :], strict=True):
        for step, members in attempt.sites.items():
            marks[rescue[: step + 1]].append(f"DIVERGENCE {len(members) ** 0.5:+.2f}")
            for node in {paths[member][: step + 1] for member in members}:
                marks[node].append(f"DIVERGENCE {-(len(members) ** -0.5):+.2f}")

    tree, lines = prefix_tree(paths), []
    for node, members in sorted(tree.items()):
        if len(tree[node[:-1]]) > 1 or members[-1] >= len(group):
            texts = node[-1][1:] if node else [group[0].task]
            shown = " -> ".join(json.dumps(text[:60], ensure_ascii=False) for text in texts)
            who = " ".join(dict.fromkeys(str(member) if member < len(group) else "teacher" for member in members))
            lines.append("  ".join([f"{'|  ' * len(node)}{shown}", f"[{who}]", *marks[node]]))
    return "\n".join(lines) + "\n"


def save_tree(run: Run, update: int, groups: list[list[Episode]], attempts: dict[int, list[Attempt]]) -> None:
    """Draw the update's longest search, of those that found a site if any did."""
    g = max(attempts, key=lambda g: (any(attempt.sites for attempt in attempts[g]), len(attempts[g])))
    (run.folder / "trees").mkdir(exist_ok=True)
    folder.write(run.folder / "trees" / f"update-{update}.txt", tree := draw_tree(run.env, groups[g], attempts[g]))
    caption = f"Of update {update}. Each line is a step, with the rollouts that took it in brackets."
    run.picture("The first tree" if update == 1 else "The latest tree", caption, text=tree)


def show_rescue(run: Run, student: Student, player: Player, skills: Skills, attempts: dict[int, list[Attempt]]) -> None:
    for told in [attempt.episode for group in attempts.values() for attempt in group if attempt.sites][:1]:
        run.show(player.retell(told), student, told, skills(told.task), "rescue")


def train(cfg: Config) -> None:
    with Run(cfg, __file__) as run:
        skills = Skills(run, cfg.skills)
        student, player = run.load()
        reference = run.reference() if cfg.updates and cfg.reference_weight else None
        check = skills.check(player, cfg.skill_check_tasks)

        for update in run.updates():  # resumes, evaluates without skills, saves, draws the progress bar
            groups = player.play(run.tasks(update), cfg.group_size, update)
            attempts = attempt_rescues(cfg, player, groups, skills, update)
            show_rescue(run, student, player, skills, attempts)
            learn(cfg, student, reference, player, groups, attempts)
            if attempts and cfg.tree_every and (update - 1) % cfg.tree_every == 0:
                save_tree(run, update, groups, attempts)
            run.log(flatten(groups), **search_metrics(flatten(groups), attempts))

        log = folder.read_lines(run.folder / "metrics.jsonl")
        privileged, replayed, total = (
            sum(line[k] for line in log) for k in ("teacher_steps", "replayed_steps", "env_steps")
        )
        shares = {"privileged_share": privileged / max(total - replayed, 1), "replayed_share": replayed / max(total, 1)}
        run.finish(**check, **shares)


if __name__ == "__main__":
    main(train, Config, LAPTOP)
