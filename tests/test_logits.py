import math

import pytest
import torch
from pytest import approx

from common import logits
from common.logits import Prediction, kl_terms, sampled_kl, token_divergence, token_kl, token_logprobs, top_k_kl


def given(rows):
    """A prediction with exactly these logits."""
    hidden = torch.as_tensor(rows, dtype=torch.float32).clone().requires_grad_()
    return Prediction(hidden, torch.eye(hidden.shape[1]))


def test_worked_kl_values():
    teacher, student = given([[2, 1, 0], [0, 0, 3]]), given([[0, 0.5, 1], [1, 0, 1]])
    forward = token_kl(teacher, student, "forward")
    assert forward.tolist() == approx([0.635479, 0.540679], abs=1e-6)
    assert token_kl(teacher, student, "reverse")[0].item() == approx(0.707571, abs=1e-6)
    forward[0].backward()
    assert student.hidden.grad[0].tolist() == approx([-0.478917, 0.062467, 0.416450], abs=1e-6)
    assert teacher.hidden.grad is None
    assert token_kl(teacher, teacher, "reverse").tolist() == [0, 0]


def test_top_k_pools_the_tail_instead_of_going_negative():
    teacher, student = (given(torch.tensor([p]).log()) for p in ([0.5, 0.3, 0.2], [0.6, 0.39, 0.01]))
    assert token_kl(teacher, student, "forward", top_k=2).item() == approx(0.429, abs=5e-4)  # truncated: -0.170


def test_a_vanishing_tail_gives_finite_gradients():
    student = given([[90, 0, 0, 0]])
    token_kl(given([[1, 0, 0, 0]]), student, "forward", top_k=1).backward()
    assert student.hidden.grad.isfinite().all() and student.hidden.grad[0, 0] > 0


def test_sampled_kl_is_unbiased():
    p, other = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.1, 0.1, 0.8])
    assert (p * sampled_kl(p.log(), other.log())).sum().item() == approx((p * (p / other).log()).sum().item())


@pytest.mark.parametrize("top_k", [None, 1, 5, 40])
@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_chunks_give_the_values_and_gradients_of_full_logits(direction, top_k, monkeypatch):
    monkeypatch.setitem(logits.CHUNK_LOGITS, "cpu", 4 * 48)
    torch.manual_seed(0)
    teacher = Prediction(torch.randn(11, 4), torch.randn(42, 4), temperature=0.7, vocabulary=40)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(11, 6), (48, 6), (48,)]]
    targets = torch.randint(40, (11,))
    student = Prediction(*leaves, temperature=0.7, vocabulary=40)
    ours = token_kl(teacher, student, direction, top_k) + token_logprobs(student, targets)

    q = ((teacher.hidden @ teacher.weight.T)[:, :40].double() / 0.7).softmax(1)
    p = ((leaves[0] @ leaves[1].T + leaves[2])[:, :40].double() / 0.7).softmax(1)
    naive = p[range(11), targets].log()
    if top_k in (1, 5):
        order = q.argsort(1, descending=True)
        q, p = (x.gather(1, order) for x in (q, p))
        q, p = (torch.cat([x[:, :top_k], x[:, top_k:].sum(1, keepdim=True)], 1) for x in (q, p))
    naive = naive + (q * (q / p).log() if direction == "forward" else p * (p / q).log()).sum(1)
    torch.testing.assert_close(ours, naive.float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), leaves) for x in (ours, naive)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("chunk_tokens", [2, 600])
def test_in_bf16_the_heads_gradient_is_as_exact_from_many_chunks_as_from_one(chunk_tokens, monkeypatch):
    monkeypatch.setattr(logits, "CHUNK_TOKENS", chunk_tokens)
    monkeypatch.setattr(logits, "_HEAD_ROWS", 20)
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(600, 8) + 1, torch.randn(48, 8) / 8, torch.randn(48) / 8
    leaves = [x.bfloat16().requires_grad_() for x in (hidden, weight, bias)]
    targets = torch.randint(4, (600,))
    ours = torch.autograd.grad(token_logprobs(Prediction(*leaves, vocabulary=41), targets).sum(), leaves)

    hidden, weight, bias = (x.detach().double().requires_grad_() for x in leaves)
    naive = (hidden @ weight.T + bias)[:, :41].log_softmax(1)[range(600), targets].sum()
    for found, exact in zip(ours, torch.autograd.grad(naive, [hidden, weight, bias]), strict=True):
        assert (found - exact).norm() < 2**-8 * exact.norm()  # what one rounding to bf16 may cost
    assert not ours[1][41:].any()


def test_nothing_of_size_tokens_by_vocabulary_is_made_or_kept(monkeypatch):
    monkeypatch.setitem(logits.CHUNK_LOGITS, "cpu", 10 * 1000)
    made, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(logits.F, "linear", lambda x, *rest: made.append(len(x)) or linear(x, *rest))
    student = Prediction(torch.randn(300, 4, requires_grad=True), torch.randn(1000, 4, requires_grad=True))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        values = token_logprobs(student, torch.zeros(300, dtype=torch.long)) + token_kl(student, student, "reverse")
    values.sum().backward()
    assert max(made) == 10
    assert sum(kept) < 300 * 1000 / 10


def without(rows, impossible):
    """A prediction in which some tokens have a logit of -inf."""
    prediction = given(rows)
    prediction.bias = torch.zeros(len(rows[0]))
    prediction.bias[impossible] = -torch.inf
    return prediction


def naive_divergence(teacher_logits, student_logits, direction, top_k):
    """In probabilities, and only over the outcomes that can happen."""
    q, p = teacher_logits.double().softmax(0), student_logits.double().softmax(0)
    if top_k:
        order = q.argsort(descending=True)
        q, p = (torch.cat([x[order[:top_k]], x[order[top_k:]].sum()[None]]) for x in (q, p))

    def kl(first, second):
        return (first[first > 0] * (first[first > 0] / second[first > 0]).log()).sum()

    if direction == "jsd":
        return (kl(q, (p + q) / 2) + kl(p, (p + q) / 2)) / 2
    return kl(q, p) if direction == "forward" else kl(p, q)


@pytest.mark.parametrize("top_k", [None, 1, 3, 4])
@pytest.mark.parametrize("direction", ["forward", "reverse", "jsd"])
@pytest.mark.parametrize(("for_teacher", "for_student"), [([3, 4], []), ([3, 4], [3, 4]), ([], [3, 4]), ([3, 4], [4])])
def test_impossible_tokens_give_the_kl_of_the_mathematics(for_teacher, for_student, direction, top_k):
    teacher, student = without([[3, 2, 1, 0, -1]], for_teacher), without([[0, 1, 0.5, 2, 1]], for_student)
    expected = naive_divergence(teacher.hidden[0] + teacher.bias, student.hidden[0] + student.bias, direction, top_k)
    found = [token_kl(teacher, student, direction, top_k)]
    if direction == "forward" and top_k:
        found.append(top_k_kl([logits.top_k(teacher, top_k)], student))
    gradient = torch.autograd.grad(expected, student.hidden)
    for ours in found:
        assert ours.item() == approx(expected.item(), abs=1e-5)
        if expected.isfinite():
            torch.testing.assert_close(torch.autograd.grad(ours, student.hidden), gradient)


def test_a_sampled_token_that_is_impossible_for_the_other_gives_infinity_and_no_nan():
    logprobs = torch.tensor([-1.0, -1.0], requires_grad=True)
    estimate = sampled_kl(logprobs, torch.tensor([-torch.inf, -1.0]))
    assert estimate.tolist() == [math.inf, 0]
    assert torch.autograd.grad(estimate[1], logprobs)[0].tolist() == [0, 0]


def test_a_divergence_of_two_teachers_with_a_value_to_log(monkeypatch):
    monkeypatch.setitem(logits.CHUNK_LOGITS, "cpu", 2 * 3 * 5)  # two tokens a chunk
    torch.manual_seed(0)
    first, second, student = (given(torch.randn(7, 5)) for _ in range(3))

    def between(log_first, log_second, log_student):
        loss = kl_terms(log_first, log_student).sum(1) + 2 * kl_terms(log_second, log_student).sum(1)
        return loss, {"entropy": -(log_student.exp() * log_student).sum(1)}

    loss, logged = token_divergence([first, second], student, between)
    loss.sum().backward()
    a, b, p = (torch.distributions.Categorical(logits=x.hidden.detach()) for x in (first, second, student))
    torch.testing.assert_close(
        loss, torch.distributions.kl_divergence(a, p) + 2 * torch.distributions.kl_divergence(b, p)
    )
    torch.testing.assert_close(logged, {"entropy": p.entropy()})
    torch.testing.assert_close(student.hidden.grad, 3 * p.probs - a.probs - 2 * b.probs)
    assert first.hidden.grad is second.hidden.grad is None


def test_swapping_teacher_and_student_is_an_error():
    frozen = Prediction(torch.ones(1, 2), torch.eye(2))
    with pytest.raises(ValueError, match="The teacher comes first"):
        token_kl(given([[0, 1]]), frozen, "reverse")
