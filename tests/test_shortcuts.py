"""Each way of saving work gives the naive values and gradients, and does save the work. Nothing here is timed."""

import pickle
import random
from array import array
from collections import Counter
from concurrent.futures import Future

import pytest
import torch
from support import (
    END,
    PARITY,
    SMALL,
    VOCABULARY,
    make_model,
    make_tokenizer,
    naive_logprobs,
    plain_model,
    random_episodes,
    recorded_gradients,
    relative_error,
)

from common import attention, ranks, sampling
from common.chat import Chat
from common.episodes import Episode, Turn, flatten, shared_length, turns_of
from common.packing import pack, pack_here
from common.policy import Policy, Student
from common.rollouts import Player
from common.sampling import TransformersSampler
from common.settings import Settings
from envs.pool import Pool


def distinct(turns):
    sequences = [turn.prompt + turn.reply[:-1] for turn in turns]
    return len({tuple(tokens[: i + 1]) for tokens in sequences for i in range(len(tokens))})


def passes(model):
    """A list that gains the number of tokens of each forward pass."""
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def update(student, episodes, weights, old_logprobs=None):
    """The loss is -weight * ratio. Returns the gradient of each step, and the old log-probabilities that it used."""
    used = {}
    with recorded_gradients() as steps:
        for minibatch in student.minibatches(episodes, weights, old_logprobs=old_logprobs):
            for batch in minibatch:
                new, old = student.new_and_old_logprobs(batch)
                used |= zip(batch.turns, old.split([len(turn.reply) for turn in batch.turns]), strict=True)
                loss = -batch.per_token(weights) * (new - old).exp()
                student.backward(batch.episode_mean(loss) + batch.token_mean(loss))
            student.step()
    return steps, used


@pytest.mark.parametrize("packing", ["tree", "rows"])
@pytest.mark.parametrize("seed", range(4))
def test_skipping_turns_of_weight_zero_changes_no_gradient(student, packing, seed):
    episodes, plain, draw = random_episodes(seed, 10), plain_model(student), random.Random(seed)
    weights = {turn: draw.choice([0.0, 0.0, -1.0, 2.5]) for turn in turns_of(episodes)}
    ours = Student(Settings(student, packing=packing, micro_batch_tokens=[20, 1000][seed % 2]))
    (gradient,), trained = update(ours, episodes, weights)
    assert set(trained) == {turn for turn in weights if weights[turn]} != set(weights)

    losses = [torch.cat([-weights[t] * naive_logprobs(plain, t) for t in e.turns]) for e in episodes if e.turns]
    (torch.stack([loss.mean() for loss in losses]).mean() + torch.cat(losses).mean()).backward()
    assert relative_error(gradient, torch.cat([weight.grad.flatten() for weight in plain.parameters()])) < 1e-5


def test_with_every_turn_skipped_the_optimiser_steps_as_it_would_have_and_the_gap_is_measured(student):
    episodes, plain = random_episodes(0), plain_model(student)
    for turn in turns_of(episodes):
        turn.logprobs = (naive_logprobs(plain, turn) + 0.25).tolist()
    skipping, naive = (Student(Settings(student, lr=1e-3)) for _ in range(2))
    for ours, tiny in [(skipping, 0.0), (naive, 1e-30)]:
        update(ours, episodes, dict.fromkeys(turns_of(episodes), 1.0))  # AdamW now has momentum
        ours.take_metrics()
        (gradient,), trained = update(ours, episodes, dict.fromkeys(turns_of(episodes), tiny))
        assert gradient.abs().max() < 1e-20 and bool(trained) == bool(tiny)
    torch.testing.assert_close(skipping.parameters, naive.parameters, atol=1e-7, rtol=0)

    fresh = Student(Settings(student))
    update(fresh, episodes, dict.fromkeys(turns_of(episodes), 0.0))
    assert fresh.take_metrics()["logprob_gap"] == pytest.approx(0.25, abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_one_step_takes_one_pass_over_the_distinct_tokens_and_so_does_a_teacher(student, seed):
    episodes = random_episodes(seed)
    for turn in turns_of(episodes):
        turn.logprobs = [0.0] * len(turn.reply)
    ours, teacher = Student(Settings(student)), Policy(student, Settings())
    counts = passes(ours.model), passes(teacher.model)
    update(ours, episodes, dict.fromkeys(turns_of(episodes), 1.0))
    teacher.score(episodes)
    assert counts[0] == counts[1] == [distinct(turns_of(episodes))]


@pytest.mark.parametrize("scored_first", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_in_later_steps_the_old_policy_is_still_the_one_before_the_first(student, seed, scored_first):
    episodes, plain = random_episodes(seed, 10), plain_model(student)
    ours = Student(Settings(student, minibatch_turns=5, lr=1e-2))
    weights = dict.fromkeys(turns_of(episodes), 1.0)
    for _ in range(2):  # the second update must take nothing over from the first
        plain.load_state_dict(ours.model.state_dict())
        scores = ours.score(episodes) if scored_first else None
        counts = passes(ours.model)
        steps, old = update(ours, episodes, weights, scores)
        ours.take_metrics()
        assert len(steps) > 1 and len(counts) == len(steps) + (not scored_first)
        for turn in weights:
            torch.testing.assert_close(old[turn], naive_logprobs(plain, turn), atol=1e-4, rtol=0)


def test_asking_for_the_old_policy_too_late_is_an_error(student):
    ours = Student(Settings(student, minibatch_turns=5))
    (first,), (second,), *_ = ours.minibatches(random_episodes(0, 10))
    ours.backward(ours.logprobs(first).sum())
    ours.step()
    with pytest.raises(RuntimeError, match="The old policy is gone"):
        ours.new_and_old_logprobs(second)


def groups_of(tasks, members, prompt=200, reply=20):
    return [
        Episode("", turns=[Turn([task] * prompt, [member] * reply, [])])
        for task in range(tasks)
        for member in range(members)
    ]


def test_attention_does_not_grow_with_the_square_of_a_pack(student, monkeypatch):
    policy, attend, pairs = Policy(student, Settings(micro_batch_tokens=10**6)), attention.F, []
    real = attend.scaled_dot_product_attention

    def counted(query, key, *rest, **options):
        pairs[-1] += query[..., 0].numel() * key.shape[2]
        return real(query, key, *rest, **options)

    monkeypatch.setattr(attention, "F", type("F", (), {"scaled_dot_product_attention": counted}))
    for tasks, members in [(2, 8), (20, 8), (2, 80)]:
        pairs.append(0)
        policy.score(groups_of(tasks, members))
    assert pairs[0] > 0 and max(pairs) <= 10 * pairs[0]


def test_packs_are_cut_between_tasks_where_they_can_be():
    episodes = groups_of(tasks=6, members=8)  # 352 distinct tokens a task
    batches = pack(episodes, 1000, tree=True)
    assert [batch.inputs["input_ids"].numel() for batch in batches] == [704] * 3


def by_rank(monkeypatch, size, make_batches):
    """For each rank, the batches that it makes."""
    monkeypatch.setattr(ranks, "SIZE", size)
    plans = []
    for rank in range(size):
        monkeypatch.setattr(ranks, "RANK", rank)
        plans.append(make_batches())
    return plans


def tokens_in(batch):
    return batch.inputs["input_ids"].numel()


def lock_step_tokens(plans):
    """Every pass takes all ranks as long as its largest batch."""
    return sum(len(batches) * max(map(tokens_in, batches)) for batches in zip(*plans, strict=True))


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.parametrize("seed", range(25))
def test_all_ranks_get_equally_many_batches_within_the_limit_and_every_turn_once(tree, seed, monkeypatch):
    draw = random.Random(seed)
    episodes = random_episodes(seed, draw.choice([0, 1, 5, 30, 30]))
    limit = draw.choice([1, 20, 40, 80, 1000])
    skip = {turn for turn in turns_of(episodes) if draw.random() < 0.2}
    plans = by_rank(monkeypatch, draw.choice([1, 2, 3, 8]), lambda: pack(episodes, limit, tree, skip=skip))
    assert len({len(plan) for plan in plans}) == 1 and plans[0]
    batches = [batch for plan in plans for batch in plan]
    assert Counter(turn for batch in batches for turn in batch.turns) == Counter(set(turns_of(episodes)) - skip)
    for batch in batches:
        longest = max((len(turn.prompt + turn.reply) - 1 for turn in batch.turns), default=1)
        assert tokens_in(batch) <= limit or tokens_in(batch) == longest  # a longer row goes alone
        assert not tree or tokens_in(batch) == max(distinct(batch.turns), 1)


def windows(seed):
    """A minibatch like ALFWorld's with --history 2, at a tenth of the tokens: 246 turns of two tasks."""
    draw = random.Random(seed)
    episodes = []
    for task, own in [(1, draw.randint(70, 110)), (2, draw.randint(70, 110))]:
        for member in range(3):
            prompts = [[task] * 55 + [50 * member + i] + [0] * round(draw.gauss(own, 9)) for i in range(41)]
            episodes.append(Episode("", turns=[Turn(prompt, [1], []) for prompt in prompts]))
    return episodes


@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.parametrize("seed", range(3))
def test_little_of_a_pass_is_lost_to_waiting_and_to_repeated_prefixes(size, seed, monkeypatch):
    episodes = windows(seed)
    plans = by_rank(monkeypatch, size, lambda: pack(episodes, 1638, tree=True))
    assert Counter(turn for plan in plans for batch in plan for turn in batch.turns) == Counter(turns_of(episodes))
    computed = sum(tokens_in(batch) for plan in plans for batch in plan)
    assert computed > 0.98 * lock_step_tokens(plans)
    assert distinct(turns_of(episodes)) > 0.92 * lock_step_tokens(plans)

    plans = by_rank(monkeypatch, size, lambda: pack(episodes, 1638, tree=False))
    assert sum(len(turn.prompt) for turn in turns_of(episodes)) > 0.92 * lock_step_tokens(plans)


def test_long_rows_run_beside_each_other(monkeypatch):
    turns = [Turn([number] * length, [1], []) for number, length in enumerate([90, 60, 60, 90, 90, 60, 60, 90])]
    plans = by_rank(monkeypatch, 4, lambda: pack([Episode("", turns=turns)], 100, tree=True))
    assert lock_step_tokens(plans) == 4 * (90 + 60)


@pytest.mark.parametrize("tree", [True, False])
def test_a_rank_with_fewer_turns_of_its_own_spreads_them_over_as_many_batches_as_the_others_need(tree, monkeypatch):
    monkeypatch.setattr(ranks, "gather", lambda count: [count, 3])
    turns = [Turn([number] * 10, [1], []) for number in range(6)]
    assert list(map(tokens_in, pack_here(turns, 50, tree))) == [20, 20, 20]
    assert [batch.turns for batch in pack_here(turns[:1], 50, tree)] == [turns[:1], [], []]


@pytest.mark.parametrize("kind", [list, lambda ids: array("I", ids)])
def test_shared_length_is_that_of_the_common_prefix(kind):
    draw = random.Random(0)
    for _ in range(500):
        first, second = (draw.choices([1, 2], [9, 1], k=draw.randint(0, 12)) for _ in range(2))
        longest = max(n for n in range(min(len(first), len(second)) + 1) if first[:n] == second[:n])
        assert shared_length(kind(first), kind(second)) == longest


def sent(value):
    """As another rank receives it."""
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_a_rank_packs_received_turns_rightly(tree, seed, monkeypatch):
    episodes = random_episodes(seed, 10)
    monkeypatch.setattr(ranks, "SIZE", 3)
    monkeypatch.setattr(ranks, "RANK", seed % 3)
    received = sent(episodes)
    originals = dict(zip(turns_of(received), turns_of(episodes), strict=True))
    batches = pack(received, 30, tree)
    assert any(batch.turns for batch in batches)

    for batch, naive in zip(batches, pack(episodes, 30, tree), strict=True):
        turns = [originals[turn] for turn in batch.turns]
        assert turns == naive.turns and batch.targets.tolist() == [token for turn in turns for token in turn.reply]
        before_targets = [token for turn in turns for token in turn.prompt[-1:] + turn.reply[:-1]]
        assert batch.inputs["input_ids"].flatten()[batch.positions].tolist() == before_targets


def player_of(student, **changes):
    cfg = Settings(student, **SMALL | changes)
    sampler, weights = TransformersSampler(cfg, VOCABULARY, [END]), plain_model(student).named_parameters
    return Player(cfg, Chat(make_tokenizer()), Pool(PARITY, {"winnable": False}, 1), sampler, weights)


def test_the_sampler_computes_each_distinct_prefix_once(student):
    player = player_of(student)
    counts = passes(player.sampler._model)
    turns = turns_of(flatten(player.play(["train 0", "train 1"], 4, 0)))
    assert sum(counts) == distinct(turns)


@pytest.mark.parametrize("packing", ["auto", "rows"])
def test_the_samplers_linear_layers_give_the_same_product_for_few_tokens_and_many(tmp_path, packing):
    plain = plain_model(student := make_model(tmp_path, hidden_size=sampling._WIDE, initializer_range=0.05))
    for name, weight in plain.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(weight)  # they start at 0
    plain.save_pretrained(student)
    player = player_of(student, packing=packing)
    counts = passes(player.sampler._model)
    for turn in turns_of(flatten(player.play(["train 0", "train 1"], 4, 0))):
        torch.testing.assert_close(torch.tensor(turn.logprobs), naive_logprobs(plain, turn, 0.6), atol=1e-4, rtol=0)
    assert min(counts) <= sampling._FEW_TOKENS < max(counts)


@pytest.mark.parametrize("tied", [False, True])
def test_the_sampler_is_right_where_it_keeps_only_its_own_copy_of_a_layer(tmp_path, monkeypatch, tied):
    monkeypatch.setattr(sampling, "_VERY_WIDE", sampling._WIDE)
    student = make_model(tmp_path, hidden_size=sampling._WIDE, initializer_range=0.05, tie_word_embeddings=tied)
    player, plain = player_of(student), plain_model(student)
    turns = turns_of(flatten(player.play(["train 0", "train 1"], 4, 0)))
    for turn in turns:
        torch.testing.assert_close(torch.tensor(turn.logprobs), naive_logprobs(plain, turn, 0.6), atol=1e-4, rtol=0)


@pytest.mark.parametrize("history", ["all", 0, 1])
@pytest.mark.usefixtures("any_attention")
def test_the_samplers_cache_forgets_finished_episodes_and_stays_right(student, history, monkeypatch):
    player, plain = player_of(student, history=history, parallel_episodes=2, max_turns=4), plain_model(student)
    sizes, sleep = [], player.sampler.sleep
    monkeypatch.setattr(player.sampler, "sleep", lambda: sizes.append(player.sampler._capacity) or sleep())
    turns = turns_of(flatten(player.play(["train 0", "train 1"], 8, 0)))
    assert 0 < sizes[-1] <= 1.5 * 2 * max(len(turn.prompt + turn.reply) for turn in turns) < distinct(turns)
    for turn in turns:
        torch.testing.assert_close(torch.tensor(turn.logprobs), naive_logprobs(plain, turn, 0.6), atol=1e-4, rtol=0)


def test_sampling_goes_on_while_one_environment_is_busy(student, monkeypatch):
    player, stuck, steps = player_of(student), Future(), []
    call = player.pool.call

    def slow_call(slot, method, *arguments):
        answer = call(slot, method, *arguments)
        if method == "act":
            steps.append(slot)
            if steps.count(0) == 1 and slot == 0:
                stuck.answer = answer.result()
                return stuck
            if steps.count(1) == 3 and slot == 1:  # the other episode's last turn
                stuck.set_result(stuck.answer)
        return answer

    monkeypatch.setattr(player.pool, "call", slow_call)
    monkeypatch.setattr(
        "common._scheduler.wait", lambda futures, **_: futures == [] or stuck.done() or pytest.fail("idle")
    )
    player.play(["train 0"], 2, 0)
    assert steps[-2:] == [0, 0] and len(steps) == 6
