"""Packing, scoring and the update, against one ordinary forward pass for each turn."""

import weakref

import pytest
import torch
from pytest import approx
from support import END, VOCABULARY, make_tokenizer, naive_logprobs, plain_model, random_episodes, relative_error

from common import attention, models
from common.episodes import Episode, Turn, turns_of
from common.logits import token_divergence, token_kl, token_logprobs
from common.packing import pack, split_minibatches
from common.policy import Policy, Student
from common.run import export
from common.settings import Settings
from envs import UsageError


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("packing", ["tree", "rows"])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("any_attention")
def test_any_packing_gives_the_naive_values_and_gradients(student, packing, seed):
    episodes, plain = random_episodes(seed), plain_model(student)
    size = [1, 25, 60, 1000][seed % 4]
    ours = Student(Settings(student, packing=packing, micro_batch_tokens=size, temperature=0.6))
    naive = {turn: naive_logprobs(plain, turn, 0.6) for turn in turns_of(episodes)}
    scores = ours.score(episodes)
    for turn in naive:
        torch.testing.assert_close(scores[turn], naive[turn], atol=3e-5, rtol=0)

    (minibatch,) = ours.minibatches(episodes)
    for batch in minibatch:
        logprobs = ours.logprobs(batch)
        ours.backward(batch.episode_mean(logprobs) + batch.token_mean(logprobs**2))
    by_episode = [torch.cat([naive[turn] for turn in episode.turns]) for episode in episodes if episode.turns]
    (torch.stack([x.mean() for x in by_episode]).mean() + (torch.cat(by_episode) ** 2).mean()).backward()
    assert relative_error(gradient(ours.model), gradient(plain)) < 1e-5


def test_the_papers_batch_takes_25_steps_of_whole_episodes():
    episodes = [Episode("", turns=[Turn([1], [1], []) for _ in range(50)]) for _ in range(128)]
    minibatches = split_minibatches(episodes, 256)
    assert len(minibatches) == 25 and {len(minibatch) for minibatch in minibatches} == {5, 6}
    assert [episode for minibatch in minibatches for episode in minibatch] == episodes
    assert split_minibatches([Episode("")], 256) == []


def test_stop_tokens_are_trained_and_the_head_sees_only_replies(student):
    """The tokenizer's pad token is its stop token."""
    prompt = [5, END] * 1000
    episodes = [Episode("", turns=[Turn(prompt, reply, [])]) for reply in ([7, END], [7, 8, END])]
    for tree in (True, False):
        (batch,) = pack(episodes, 10_000, tree)
        assert sorted(batch.targets.tolist()) == [7, 7, 8, END, END]
        assert len(Policy(student, Settings()).predict(batch).hidden) == 5


def test_the_head_is_multiplied_with_its_padding_which_gets_no_probability(student):
    (batch,) = pack(random_episodes(0), 1000, tree=True)
    prediction = Policy(student, Settings()).predict(batch)
    assert len(prediction.weight) == 288
    total = token_divergence(prediction, prediction, lambda _, logprobs: logprobs[:, :VOCABULARY].exp().sum(1))
    torch.testing.assert_close(total, torch.ones_like(total))


def test_one_attention_mask_serves_all_layers_and_is_freed_after_the_pass(student, monkeypatch):
    ours, masks, make = Student(Settings(student)), [], attention._mask

    def recorded(*arguments):
        mask = make(*arguments)
        masks.append(weakref.ref(mask))
        return mask

    monkeypatch.setattr(attention, "_mask", recorded)
    (batch,) = pack(random_episodes(0), 1000, tree=True)
    loss = ours.logprobs(batch).sum()
    assert len(masks) == 1 and masks[0]() is not None
    ours.backward(loss)
    assert len(masks) == 1 and masks[0]() is None


def test_heads_of_different_lengths_can_teach_each_other(student, teacher):
    assert models.shared_vocabulary(teacher, student)
    (batch,) = pack(random_episodes(0), 1000, tree=True)
    first, second = (Policy(name, Settings()).predict(batch) for name in (student, teacher))
    for pair in ((first, second), (second, first)):
        for top_k in (None, 8):
            assert (token_kl(*pair, "forward", top_k) > 0).all()


@pytest.mark.parametrize(("call_cost", "long"), [(4000, 63), (200_000, 447)], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("broken", [None, "_mask", "causal_lower_right"])
def test_packing_is_a_tree_unless_that_changes_the_numbers_and_is_printed(
    student, broken, precision, call_cost, long, monkeypatch, capsys
):
    monkeypatch.setattr(attention, "_CALL_COST", call_cost)
    monkeypatch.setattr(attention, "LONG", long)
    if broken:
        monkeypatch.setattr(attention, broken, lambda *_: None)
    assert Policy(student, Settings(precision=precision)).packs_trees == (not broken)
    assert ("a tree changes its hidden states by" if broken else f"{student}: a tree.") in capsys.readouterr().out


def test_a_model_that_a_tree_would_change_reads_rows_and_refuses_tree_packing(student, monkeypatch):
    monkeypatch.setattr(attention, "_mask", lambda *_: None)
    policy, plain = Policy(student, Settings()), plain_model(student)
    (tree,) = pack(random_episodes(0), 1000, tree=True)
    for scores in (policy.score(random_episodes(0)), tree.by_turn(policy.logprobs(tree))):
        for turn, logprobs in scores.items():
            torch.testing.assert_close(logprobs, naive_logprobs(plain, turn), atol=3e-5, rtol=0)
    with pytest.raises(UsageError, match="cannot be packed as a tree"):
        Policy(student, Settings(packing="tree"))


def test_tiny_steps_survive_bf16_arithmetic(student, tmp_path):
    plain_model(student).bfloat16().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    ours = Student(Settings(str(tmp_path), precision="bf16", lr=1e-6, weight_decay=0))
    weight = ours.parameters["model.norm.weight"]
    weight.data.fill_(0.02)
    for _ in range(100):
        ours.backward(weight.sum())
        ours.step()
    assert 0.02 - weight[0].item() == approx(1e-4, rel=0.02)


def test_gradient_checkpointing_recomputes_layers_and_changes_nothing(student):
    gradients, calls = [], []
    for on in (True, False):
        ours = Student(Settings(student, gradient_checkpointing=on))
        ours.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, on=on: calls.append(on))
        (batch,) = pack(random_episodes(0), 1000, tree=True)
        ours.backward(ours.logprobs(batch).sum())
        gradients.append(gradient(ours.model))
    assert calls == [True, True, False]
    assert torch.equal(*gradients)


@pytest.mark.parametrize("rank", [0, 4])
def test_the_saved_model_is_the_trained_one_in_plain_transformers(teacher, tmp_path, rank):
    ours, episodes = Student(Settings(teacher, lora_rank=rank, lr=1e-2)), random_episodes(0)
    before = ours.score(episodes)
    (batch,) = pack(episodes, 1000, tree=True)
    ours.backward(-ours.logprobs(batch).sum())
    ours.step()
    assert all(("lora_" in name) == bool(rank) for name in ours.parameters)
    export.save_model(ours, Settings(teacher, lora_rank=rank), tmp_path)
    after, plain = ours.score(episodes), plain_model(tmp_path)
    assert sum(x.sum() for x in after.values()) > sum(x.sum() for x in before.values()) + 10
    for turn in after:
        torch.testing.assert_close(after[turn], naive_logprobs(plain, turn), atol=1e-4, rtol=0)


def test_long_and_short_episodes_count_equally_across_minibatches(student):
    episodes = [Episode("", turns=[Turn([1], [1], []) for _ in range(turns)]) for turns in (2, 2, 2, 2, 8)]
    batches = [batch for (batch,) in Student(Settings(student, minibatch_turns=8)).minibatches(episodes)]
    assert len(batches) == 2
    for episode in episodes:
        share = sum(b.episode_mean(b.per_token({t: float(t in episode.turns) for t in b.turns})) for b in batches)
        assert share.item() == approx(2 / 5)


def train_for_epochs(ours, minibatches):
    """The old log-probabilities that each step was given, by turn."""
    seen = []
    for minibatch in minibatches:
        seen.append({})
        for batch in minibatch:
            logprobs, old = ours.new_and_old_logprobs(batch)
            seen[-1] |= zip(batch.turns, old.split([len(turn.reply) for turn in batch.turns]), strict=True)
            ours.backward(batch.token_mean(-(logprobs - old).exp()))
        ours.step()
    return seen


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("minibatch_turns", [4, 100])
def test_epochs_share_the_old_policy(student, minibatch_turns, calls):
    episodes, plain = random_episodes(0), plain_model(student)
    ours = Student(Settings(student, lr=1e-2, minibatch_turns=minibatch_turns))
    steps = []
    for _ in range(calls):
        steps += train_for_epochs(ours, ours.minibatches(episodes, epochs=3 // calls))
    assert len(steps) == 3 * len(split_minibatches(episodes, minibatch_turns))
    for step in steps:
        for turn, old in step.items():
            torch.testing.assert_close(old, naive_logprobs(plain, turn), atol=3e-5, rtol=0)
    assert all((ours.score(episodes)[turn] - old).abs().max() > 0.1 for turn, old in steps[-1].items())


def test_new_turns_and_a_new_update_have_the_present_weights_as_their_old_policy(student):
    first, second = random_episodes(0), random_episodes(1)
    ours = Student(Settings(student, lr=1e-2))
    expected = ours.score(first)
    train_for_epochs(ours, ours.minibatches(first))
    expected |= ours.score(second)
    for step in train_for_epochs(ours, ours.minibatches(first + second, epochs=2)):
        torch.testing.assert_close([step[turn] for turn in expected], list(expected.values()), atol=3e-5, rtol=0)

    ours.take_metrics()
    expected = ours.score(first)
    (step,) = train_for_epochs(ours, ours.minibatches(first))
    torch.testing.assert_close([step[turn] for turn in expected], list(expected.values()), atol=3e-5, rtol=0)


def test_a_hint_may_not_push_a_turn_past_the_models_positions(student):
    def retell(episode, hint):
        return Episode("", turns=[Turn([1] * len(hint) + turn.prompt, turn.reply, []) for turn in episode.turns])

    policy = Policy(student, Settings(), retell)
    episodes = [Episode("", turns=[Turn([1], [2], [])])]
    too_long = policy.view(episodes, ["x" * 4095])  # a method looks at this, to leave the episode out
    with pytest.raises(UsageError, match=r"a turn has 4097 tokens, but .* has 4096 positions"):
        policy.score(episodes, ["x" * 4095])
    with pytest.raises(UsageError, match="a turn has 4097 tokens"):
        policy.predict_instead(policy.batches(turns_of(episodes))[0], too_long)
    policy._positions = 5
    assert list(policy.score(episodes, ["xxx"])) == episodes[0].turns


def test_two_gradients_of_one_forward_pass_and_then_the_head_is_freed(student, teacher):
    cfg = Settings(student, precision="bf16")  # the head is then a copy
    ours, frozen = Student(cfg), Policy(teacher, cfg)
    (batch,) = pack(random_episodes(0), 1000, tree=True)

    def losses():
        prediction = ours.predict(batch)
        kl = token_kl(frozen.predict(batch), prediction, "reverse").sum()
        return (
            kl,
            kl + token_logprobs(prediction, batch.targets).sum(),
            weakref.ref(prediction.weight.untyped_storage()),
        )

    weights = list(ours.parameters.values())
    expected = [torch.autograd.grad(losses()[number], weights) for number in range(2)]
    first, second, head = losses()
    torch.testing.assert_close(torch.autograd.grad(first, weights, retain_graph=True), expected[0])
    assert head() is not None
    torch.testing.assert_close(torch.autograd.grad(second, weights), expected[1])
    assert head() is None
