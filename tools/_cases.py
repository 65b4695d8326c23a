"""What the course's grader tries on each function, and the usual mistakes that it recognises.

A case calls a function and returns something to compare, such as its values or its gradient. The student's function
must agree with the real one. If it agrees with a known wrong one instead, the student is told which mistake that is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean, pstdev, pvariance, stdev
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from common.episodes import Episode, Turn, flatten, turns_of
from common.logits import kl_terms

Function = Callable[..., Any]
SIGN = "The sign is flipped. Training minimises a loss, and raises the tokens whose advantage is positive."


@dataclass
class Case:
    about: str  # shown if the student's function fails it with no known mistake
    run: Callable[[Function], Any]
    mistakes: dict[str, Function] = field(default_factory=dict)  # what to say, and a function that has that mistake
    also_right: Function | None = None
    shows_values: bool = True


def _times(factor: float, function: Function) -> Function:
    return lambda *arguments: factor * function(*arguments)


def _shape(call: Callable[[Function], Any], real: Function) -> Case:
    def run(function: Function) -> str:
        result = call(function)
        return f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"

    mean = "It returns one number for all tokens. Return one for each: the training loop takes the mean."
    return Case("It must return a tensor with one number for each token.", run, {mean: lambda *x: real(*x).mean()})


def _gradient(loss: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    """Of the sum of `loss(at)`. It is zero where the graph is cut."""
    at = at.clone().requires_grad_()
    total = loss(at.clone()).sum() + 0 * at.sum()
    return torch.autograd.grad(total, at)[0]


# Assignment 0. The logits are (3 tokens, 4 ids), so that a wrong axis shows in the shape.

TEACHER = torch.tensor([[2.0, 1, 0, -1], [0, 0, 3, 1], [-1, 1, 0, 2]])
STUDENT = torch.tensor([[0.0, 0.5, 1, 2], [1, 0, 1, -2], [3, -1, 2, 0]])
TOKENS = torch.tensor([0, 2, 1])


def _forward(teacher: Tensor, student: Tensor) -> Tensor:
    return kl_terms(teacher.log_softmax(1), student.log_softmax(1)).sum(1)


def _reverse(teacher: Tensor, student: Tensor) -> Tensor:
    return _forward(student, teacher)


def _at_tokens(loss: Function) -> Function:
    """A function of logits and tokens, from one of the student's and the teacher's log-probabilities of the tokens."""

    def of_logits(teacher: Tensor, student: Tensor, tokens: Tensor) -> Tensor:
        log_p, log_q = (logits.log_softmax(1).gather(1, tokens[:, None])[:, 0] for logits in (student, teacher))
        return loss(log_p, log_q)

    return of_logits


FROM_LOGITS = {  # baselines/opd.py has no such functions, so these stand in as the real ones
    "reverse_kl": _reverse,
    "forward_kl": _forward,
    "sampled_kl_loss": _at_tokens(lambda log_p, log_q: log_p * (log_p - log_q).detach()),
}


def _normalisation(real: Function, *tokens: Tensor) -> Iterator[Case]:
    def change(teacher: Tensor, student: Tensor) -> Callable[[Function], Tensor]:
        """How the first token's value moves if the logits are these."""

        def run(function: Function) -> Tensor:
            before = function(TEACHER.clone(), STUDENT.clone(), *tokens)
            return (function(teacher.clone(), student.clone(), *tokens) - before)[0]

        return run

    shape = _shape(lambda function: function(TEACHER.clone(), STUDENT.clone(), *tokens), real)
    shape.mistakes["It reduces over the wrong axis, and so has a number for each id."] = lambda *_: TEACHER[0]
    shape.mistakes["It has a number for each id at each token. Reduce over the vocabulary."] = lambda *_: TEACHER
    yield shape
    others = torch.tensor([[1.0], [2.0], [-1.0]])
    about = "One token's result changes with the other tokens' logits. Along which axis does each operation run?"
    yield Case(about, change(TEACHER * others, STUDENT * others), shows_values=False)
    about = "Adding 5 to all the {}'s logits changes the result, but not its distribution. Are they normalised?"
    yield Case(about.format("teacher"), change(TEACHER + 5, STUDENT), shows_values=False)
    yield Case(about.format("student"), change(TEACHER, STUDENT + 5), shows_values=False)


def _exact_kl(real: Function, teacher: Tensor, prepare: Function, is_reverse: bool) -> Iterator[Case]:
    """`prepare` turns the student's logits into the function's argument."""

    def of_distributions(terms: Function) -> Function:
        """`terms` takes the log-probabilities that come first in the KL, and then the others."""
        return lambda t, s: terms(*(x.log_softmax(1) for x in ((s, t) if is_reverse else (t, s)))).sum(1)

    def gradient(function: Function) -> Tensor:
        return _gradient(lambda logits: function(teacher.clone(), prepare(logits)), STUDENT)

    yield Case(
        f"The values are wrong for the teacher's logits {TEACHER.tolist()} and the student's {STUDENT.tolist()}.",
        lambda function: function(teacher.clone(), prepare(STUDENT)),
        {
            "This is the KL in the other direction. Under whose distribution is the expectation?": (
                lambda t, s: real(s, t)
            ),
            "The sign is flipped: a KL is never negative.": lambda t, s: -real(t, s),
            "The weights come from the wrong model. Under whose distribution is the expectation?": (
                lambda t, s: -real(s, t)
            ),
            "It is too small by the size of the vocabulary. An expectation's weights already add up to 1.": (
                lambda t, s: real(t, s) / 4
            ),
            "This is a cross-entropy, which is not 0 when the two models agree.": (
                of_distributions(lambda first, second: -first.exp() * second)
            ),
            "Every id counts equally. An expectation weighs the likely ones more.": (
                of_distributions(lambda first, second: first - second)
            ),
            "The weights are logarithms, and should be probabilities.": (
                of_distributions(lambda first, second: first * (first - second))
            ),
            "It uses probabilities where log-probabilities belong.": (
                of_distributions(lambda first, second: first.exp().exp() * (first.exp() - second.exp()))
            ),
            "A softmax is applied to numbers that are probabilities already.": (
                lambda t, s: real(t.softmax(1), s.softmax(1))
            ),
        },
    )
    yield Case(
        "The values are right, but the gradient is not. Is something detached that depends on the student?",
        gradient,
        shows_values=False,
    )


def _kl_from_logits(real: Function, is_reverse: bool) -> Iterator[Case]:
    def extreme(function: Function) -> bool:
        gradient = _gradient(lambda logits: function(100 * TEACHER, logits), 100 * STUDENT)
        return bool(function(100 * TEACHER, 100 * STUDENT).isfinite().all() and gradient.isfinite().all())

    yield from _normalisation(real)
    yield from _exact_kl(real, TEACHER, torch.clone, is_reverse)
    about = "With logits 200 apart, the result is not finite. What is the log of a probability that rounds to 0?"
    yield Case(about, extreme, shows_values=False)


def reverse_kl(real: Function, _: ModuleType) -> Iterator[Case]:
    return _kl_from_logits(real, is_reverse=True)


def forward_kl(real: Function, _: ModuleType) -> Iterator[Case]:
    return _kl_from_logits(real, is_reverse=False)


def sampled_kl_loss(real: Function, _: ModuleType) -> Iterator[Case]:
    def expected_gradient(function: Function) -> Tensor:
        """Exact: every id takes its turn as the sampled token, weighted by its probability."""
        return sum((weighted_gradient(function, (TOKENS + shift) % 4) for shift in range(4)), torch.zeros(3, 4))

    def weighted_gradient(function: Function, tokens: Tensor) -> Tensor:
        probabilities = STUDENT.softmax(1).gather(1, tokens[:, None])
        return probabilities * _gradient(lambda logits: function(TEACHER.clone(), logits, tokens), STUDENT)

    def with_other_ids_exchanged(function: Function) -> Tensor:
        first = torch.zeros_like(TOKENS)
        before = _gradient(lambda logits: function(TEACHER.clone(), logits, first), STUDENT)
        return _gradient(lambda logits: function(TEACHER[:, [0, 2, 3, 1]], logits, first), STUDENT) - before

    yield from _normalisation(real, TOKENS)
    about = "It reads more from the teacher than the probability of the sampled token."
    yield Case(about, with_other_ids_exchanged, shows_values=False)
    yield Case(
        "Over the tokens that the student might sample, its mean gradient is not the reverse KL's.",
        expected_gradient,
        {
            "Its expected gradient is 0, even if its value estimates the KL. Autograd does not know that the chance "
            "of sampling a token depends on the student too.": _at_tokens(lambda log_p, log_q: log_p - log_q),
            "The sign is flipped: this drives the student away from the teacher.": _times(-1, real),
            "Its expected gradient is that of the forward KL, whatever its value estimates.": (
                lambda teacher, student, _: _forward(teacher, student)
            ),
            "The gradient also flows through a factor that your derivation treats as a constant.": (
                _at_tokens(lambda log_p, log_q: log_p * (log_p - log_q))
            ),
            "The wrong factor is held constant, so the teacher has no effect on the gradient.": (
                _at_tokens(lambda log_p, log_q: log_p.detach() * (log_p - log_q))
            ),
            "It differentiates the token's probability, which sampling has already weighed it by.": (
                _at_tokens(lambda log_p, log_q: log_p.exp() * (log_p - log_q).detach())
            ),
            "Sampling already weighs each token by its probability, and this loss does so again.": (
                _at_tokens(lambda log_p, log_q: log_p.exp() * (log_p - log_q))
            ),
        },
        shows_values=False,
    )


# Assignment 1


def _episode(success: bool, turns: int = 1, invalid: int = 0) -> Episode:
    return Episode("", turns=[Turn([1], [1], [], valid=i >= invalid) for i in range(turns)], success=success)


def group_advantages(real: Function, _: ModuleType) -> Iterator[Case]:
    def on(groups: list[list[Episode]], penalty: float = 0.0) -> Callable[[Function], list[Any]]:
        def run(function: Function) -> list[Any]:
            advantages = function(groups, penalty)
            return [advantages.get(turn, "no entry") for turn in turns_of(flatten(groups))]

        return run

    def scaled(factor: float) -> Function:
        return lambda *x: {turn: factor * advantage for turn, advantage in real(*x).items()}

    rewards = [1, 0, 0, 0]
    yield Case(
        f"The advantages are wrong for one group with the rewards {rewards}.",
        on([[_episode(bool(reward)) for reward in rewards]]),
        {
            "It has no entry for the turns. The keys are `Turn` objects.": lambda *_: {},
            SIGN: scaled(-1),
            "It uses the sample's standard deviation, which divides by n - 1.": (
                scaled(pstdev(rewards) / stdev(rewards))
            ),
            "The rewards are centred, but not scaled.": scaled(pstdev(rewards)),
            "The rewards are scaled, but not centred.": (
                lambda *x: {turn: advantage + fmean(rewards) / pstdev(rewards) for turn, advantage in real(*x).items()}
            ),
            "It divides by the variance.": scaled(pstdev(rewards) / pvariance(rewards)),
        },
    )
    yield Case(
        "An episode counts once in its group, however long it is. Here a success has one turn, and a failure three.",
        on([[_episode(True), _episode(False, 3)]]),
    )
    yield Case(
        "The advantages are wrong for two groups, with the rewards [1, 0] and [1, 1, 0].",
        on([[_episode(True), _episode(False)], [_episode(True), _episode(True), _episode(False)]]),
        {"It compares episodes of different tasks.": lambda groups, penalty: real([flatten(groups)], penalty)},
    )
    yield Case(
        "The advantages are wrong for a success, a failure, and a failure with two invalid turns at a penalty of 0.3.",
        on([[_episode(True), _episode(False), _episode(False, 2, invalid=2)]], 0.3),
        {
            "It ignores the penalty.": lambda groups, _: real(groups, 0),
            "An invalid action raises the reward.": lambda groups, penalty: real(groups, -penalty),
            "The penalty is taken once, however many turns are invalid.": lambda groups, _: real(groups, 0.15),
        },
    )
    alike = [[_episode(True, invalid=1) for _ in range(7)], [_episode(False), _episode(False)], [_episode(True)]]
    yield Case("Equal rewards, as in a group of one, must give 0. In float32, their mean can be off.", on(alike, 0.35))


def grpo_loss(real: Function, _: ModuleType) -> Iterator[Case]:
    ratio = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1])
    advantage = torch.tensor([1.0, -1, -2, 2, 3])

    def values(function: Function) -> Tensor:
        return function(ratio.clone(), advantage.clone(), 0.3)

    def optimistic(r: Tensor, a: Tensor, clip: float) -> Tensor:
        return -real(r, -a, clip)

    yield _shape(values, real)
    yield Case(
        f"The losses are wrong for the ratios {ratio.numpy()}, the advantages {advantage.numpy()} and a clip of 0.3.",
        values,
        {
            SIGN: _times(-1, real),
            "It takes the more optimistic of the two terms. The objective takes the pessimistic one.": optimistic,
            "It has the wrong sign, and takes the more optimistic of the two terms.": _times(-1, optimistic),
            "Nothing is clipped.": lambda r, a, _: real(r, a, 100),
            "It always clips, even where the ratio has moved the wrong way and should be pulled back.": (
                lambda r, a, clip: real(r.clamp(1 - clip, 1 + clip), a, clip)
            ),
            "It is right only for positive advantages. A negative factor turns a minimum into a maximum.": (
                lambda r, a, clip: a.sign() * real(r, a.abs(), clip)
            ),
            "It clips at 0.2, whatever `clip` is.": lambda r, a, _: real(r, a, 0.2),
        },
    )
    yield Case(
        "The values are right, but their gradient with respect to `ratio` is not. Is something detached?",
        lambda function: _gradient(lambda r: function(r, advantage.clone(), 0.3), ratio),
    )


# Assignment 2


def opd_loss(real: Function, _: ModuleType) -> Iterator[Case]:
    old = STUDENT[0].log_softmax(0)
    g = TEACHER[0].log_softmax(0) - old

    def expected_gradient(logits: Tensor) -> Callable[[Function], Tensor]:
        """With respect to the present student's `logits`, over tokens drawn from the old policy."""
        return lambda f: _gradient(lambda x: old.exp() * f((x.log_softmax(0) - old).exp(), g.clone()), logits)

    yield _shape(lambda function: function(torch.ones(4), g.clone()), real)
    yield Case(
        "At a ratio of 1, its expected gradient is not the reverse KL's.",
        expected_gradient(STUDENT[0]),
        {
            "The sign is flipped: this drives the student away from the teacher.": _times(-1, real),
            "Its expected gradient is 0. `g` is a constant, and sampling is not differentiated.": lambda r, g: -g,
        },
        shows_values=False,
    )
    yield Case(
        "It is right at a ratio of 1, but not after the student has moved. Is it clipped? GATS does not clip it.",
        expected_gradient(STUDENT[1]),
        {"It is right only at a ratio of 1. Who sampled the tokens?": lambda r, g: real(r.log(), g)},
        also_right=lambda r, g: real(r, g - r.log()),  # the KL itself, which GATS expands to first order
        shows_values=False,
    )


def teacher_weight(real: Function, gats: ModuleType) -> Iterator[Case]:
    def case(rule: str, schedule: str, recent: list[float], update: int, withdrawn_at: int | None = None) -> Case:
        score = 0.5 if schedule == "gap" else 0.0

        def run(function: Function) -> dict[str, Any]:
            progress = gats.Progress("", score, list(recent), withdrawn_at)
            weight = function(gats.Config(schedule=schedule, window=3, schedule_updates=10), progress, update)
            return {"weight": weight, "withdrawn_at": progress.withdrawn_at}

        given = f"`{schedule}` at update {update}, with the recent successes {recent}, M_T = {score}, K = 3 and N = 10"
        return Case(f"{rule} This is {given}.", run)

    leading = case("The weight is wrong while the teacher leads.", "gap", [0.0, 0.1, 0.5], 4)
    leading.mistakes = {
        "The weight rises as the student improves.": lambda *x: 1 - real(*x),
        "It is the gap itself, and not the gap as a share of the teacher's score.": _times(0.5, real),
    }
    yield leading
    yield case("Before the first update, M_S is 0.", "gap", [], 1)
    yield case("M_S is the mean of the updates that there are so far.", "gap", [0.1, 0.2], 3)
    yield case("A student who has passed the teacher withdraws it.", "gap", [0.5, 0.75, 0.75], 7)
    yield case("A student who equals the teacher has caught up.", "gap", [0.25, 0.5, 0.75], 7)
    yield case("A teacher that was withdrawn at update 7 never comes back.", "gap", [0.0, 0.0, 0.0], 9, withdrawn_at=7)
    yield case("A lucky start only pauses the teacher.", "gap", [0.75], 2)
    yield case("A fixed weight depends on nothing.", "fixed", [1.0, 1.0, 1.0], 20)
    yield case("The linear weight has already fallen by one step at update 1.", "linear", [], 1)
    yield case("The linear weight withdraws the teacher when it reaches 0.", "linear", [0.0, 0.0, 0.0], 10)


# Assignment 3


def contrast(real: Function, _: ModuleType) -> Iterator[Case]:
    def case(rule: str, rollouts: list[list[list[float]]], errors: list[list[int]], **more: Any) -> Case:
        def run(function: Function) -> Any:
            result = function([[torch.tensor(k) for k in steps] for steps in rollouts], errors)
            return "a tensor, not a float" if isinstance(result, Tensor) else result

        return Case(f"{rule} Here k is {rollouts}, and the error steps are {errors}.", run, **more)

    def with_k(change: Function) -> Function:
        return lambda rollouts, errors: real([[change(k) for k in steps] for steps in rollouts], errors)

    mistakes: dict[str, Function] = {
        "It reads the step after the error. Error steps count from 1.": lambda k, _: real(k, [[2], []]),
        "It counts the tokens that the teacher likes, where it should count objections.": with_k(torch.neg),
        "It counts the teacher's approval as an objection too.": with_k(torch.abs),
        "Approval of one token cancels an objection to another.": with_k(lambda k: k + 100),
        "It cuts off the step's mean at 0, where it should cut off each token.": with_k(lambda k: k.mean()[None]),
        "A step's tokens are added up, so long steps count for more.": with_k(lambda k: k * len(k)),
        "The baseline leaves out the rollout itself.": _times(2, real),
        "No baseline is subtracted.": lambda rollouts, _: rollouts[0][0].relu().mean().item(),
    }
    rollouts = [[[6.0, -2.0], [0.5]], [[1.0, -8.0, 0.5], [4.0]]]
    yield case("E is wrong.", rollouts, [[1], []], mistakes=mistakes)
    yield case(
        "A rollout that has ended is in no later baseline.", [[[1.0], [4.0]], [[1.0], [2.0]], [[9.0]]], [[2], [], []]
    )
    yield case("Each error step counts once, in any rollout.", [[[4.0], [8.0]], [[2.0], [1.0]]], [[1, 2], [1]])
    yield case("Without an error step, E is None.", [[[1.0]]], [[]])
    yield case("Without a rollout, E is None.", [], [])


def mixed_advantage(real: Function, _: ModuleType) -> Iterator[Case]:
    def on(k: list[float]) -> Callable[[Function], Tensor]:
        return lambda function: function(0.9, torch.tensor([0.75, -0.25]), torch.tensor(k))

    yield _shape(on([0.5, -1]), real)
    yield Case(
        "It is wrong for a weight of 0.9, the reward's advantages [0.75, -0.25] and k = [0.5, -1].",
        on([0.5, -1]),
        {
            "It raises the tokens that the teacher objects to.": lambda weight, a, k: real(weight, a, -k),
            "The sign is flipped. This is an advantage, and not a loss.": _times(-1, real),
            "The two weights are exchanged.": lambda weight, a, k: real(1 - weight, a, k),
            "The teacher's term has no weight.": lambda weight, a, k: real(weight, a, k / (1 - weight)),
        },
    )
    yield Case("It is wrong for k = [50, -50]. The bound holds on both sides, and for k alone.", on([50.0, -50.0]))


# Assignment 4


def divergence(real: Function, _: ModuleType) -> Iterator[Case]:
    def case(rule: str, rescue: str, failure: str, depth: int = 0, **more: Any) -> Case:
        """A path is written as observations and actions in turn."""
        paths = [tuple(tuple(path[i : i + 3]) for i in range(0, len(path) - 1, 2)) for path in (rescue, failure)]
        about = f"{rule} The paths are {paths[0]} and {paths[1]}, and the depth is {depth}."
        return Case(about, lambda function: function(*paths, depth), **more)

    mistakes: dict[str, Function] = {
        "It counts steps from 1.": lambda *x: real(*x) + 1,
        "It counts steps from the anchor, and not from the start.": lambda *x: real(*x) - x[2],
    }
    yield case("The step is wrong.", "AaBbCcDdE", "AaBbCcDxE", 2, mistakes=mistakes)
    yield case("They can part at the anchor itself.", "AaBbC", "AaBxC", 1)
    yield case("They can part at step 0, and only the first difference counts.", "AaBbC", "AxByC")
    yield case("What follows the two actions does not matter.", "AaBbC", "AaBxY")
    yield case("Agents that saw different things cannot be compared.", "AaBbC", "AaXyC")
    yield case("Once they have seen different things, no later step compares.", "AaBbCcD", "AaXbCyD")
    yield case("The failure ends before they part.", "AaBbC", "AaB")
    yield case("The rescue ends before they part.", "AaB", "AaBbC")


def comparative_advantages(real: Function, ovcsd: ModuleType) -> Iterator[Case]:
    def site(failures: int, step: int) -> Any:
        return ovcsd.Site(_episode(True, 2), step, [_episode(False, 2) for _ in range(failures)])

    def at(sites: list[Any], step_of: Function) -> Callable[[Function], list[float]]:
        turns = [episode.turns[step_of(site)] for site in sites for episode in (site.rescue, *site.failures)]
        return lambda function: [function(sites)[turn] for turn in turns]

    def scaled(factor: float) -> Function:
        return lambda sites: {turn: factor * advantage for turn, advantage in real(sites).items()}

    rewards = [1, 0, 0, 0]
    yield Case(
        "The advantages are wrong for a rescue and three failures, in that order, that part at step 0.",
        at([site(3, 0)], lambda site: site.step),
        {
            SIGN: scaled(-1),
            "It uses the sample's standard deviation, and GRPO here uses the population's.": (
                scaled(pstdev(rewards) / stdev(rewards))
            ),
            "The rewards are centred, but not scaled.": scaled(pstdev(rewards)),
        },
    )
    sites = [site(1, 1), site(2, 0)]
    about = "Each site is a group of the turns at that site's step. These two sites have one failure and two."
    yield Case(about, at(sites, lambda site: site.step))
    yield Case("A turn that is in no site must give 0.", at(sites, lambda site: 1 - site.step))


# Assignment 5


def attribution(real: Function, evolver: ModuleType) -> Iterator[Case]:
    def case(rule: str, log: str, by_outcome: bool = True, **more: Any) -> Case:
        """Each task of `log` is its type, its reward, the ids that it was offered, and those that it selected."""
        tasks = []
        for group, reward, offered, selected in map(str.split, log.split(", ")):
            retrieved = [(int(id), 0.5) for id in offered.strip("-")]
            chosen = [int(id) for id in selected.strip("-")]
            tasks.append(evolver.Experience("", group, "", retrieved, chosen, success=reward == "1"))
        about = f"{rule} Record 1 is a tip and 2 a tool. The tasks (type, reward, offered, selected) are: {log}."
        return Case(about, lambda function: dict(function(tasks, {1: "tip", 2: "tool"}.get, by_outcome)), **more)

    def scaled(factor: float) -> Function:
        return lambda *x: {id: factor * value for id, value in real(*x).items()}

    mistakes: dict[str, Function] = {
        "The sign is flipped: a record that helps has a value above 0.": scaled(-1),
        "The tier's weight is missing.": scaled(1 / evolver.ALPHA["tip"]),
        "The confidence is missing.": scaled(1 / evolver.confidence(2)),
        "The confidence counts offers, where it should count selections.": (
            scaled(evolver.confidence(5) / evolver.confidence(2))
        ),
        "The difference is not weighted by the share of tasks that selected the record.": scaled(5 / 2),
        "The mean reward of the tasks that passed over the record is not subtracted.": scaled(1 / fmean([1, 1, 0])),
    }
    yield case("V is wrong.", "A 1 1 1, A 1 1 1, A 1 1 -, A 0 1 -, A 0 1 -", mistakes=mistakes)
    yield case("A task that was not offered a record says nothing of it.", "A 1 1 1, A 0 1 -, A 1 - -")
    yield case("Tasks are compared within a type, and the types add up.", "A 1 2 2, A 0 2 -, B 1 2 2, B 0 2 2, B 0 2 -")
    yield case("A type in which all selected it adds to the confidence alone.", "A 1 1 1, A 0 1 -, B 1 1 1")
    yield case("Exactly the records that were selected get a value, even if it is 0.", "A 1 12 1")
    yield case("It is wrong with `by_outcome` false.", "A 0 12 12, A 1 12 1", by_outcome=False)


def forward_kl_of_logprobs(real: Function, _: ModuleType) -> Iterator[Case]:
    teacher = TEACHER.log_softmax(1)
    masked = TEACHER.masked_fill(TEACHER < 0, -torch.inf).log_softmax(1)

    def with_impossible_ids(function: Function) -> list[Tensor]:
        gradient = _gradient(lambda logits: function(masked.clone(), logits.log_softmax(1)), STUDENT)
        return [function(masked.clone(), STUDENT.log_softmax(1)), gradient]

    yield _shape(lambda function: function(teacher.clone(), STUDENT.log_softmax(1)), real)
    yield from _exact_kl(_forward, teacher, lambda logits: logits.log_softmax(1), is_reverse=False)
    about = (
        "It fails where the teacher's probability is 0. What is the limit of q log q there, and what does torch give?"
    )
    yield Case(about, with_impossible_ids, shows_values=False)
