"""Answers that students give to the course, as the bodies of its functions.

Each function has a first right answer, other right answers, and mistakes. A mistake replaces a piece of the first
answer, and has some words of what the grader should say of it.
"""

BOTH = "log_p, log_q = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)\n"
SAMPLED = """
log_p = student_logits.log_softmax(-1).gather(1, tokens[:, None]).squeeze(1)
log_q = teacher_logits.log_softmax(-1)[range(len(tokens)), tokens]
"""

RIGHT = {
    "opd reverse_kl": [
        BOTH + "return (log_p.exp() * (log_p - log_q)).sum(-1)",
        BOTH + "return torch.nn.functional.kl_div(log_q, log_p, reduction='none', log_target=True).sum(1)",
        BOTH + "return torch.einsum('tv,tv->t', student_logits.softmax(1), (log_p - log_q).detach())",
    ],
    "opd forward_kl": [
        BOTH + "return (log_q.exp() * (log_q - log_p)).sum(-1)",
        "q = teacher_logits.double().softmax(1)\n"
        "return torch.nn.functional.cross_entropy(student_logits.double(), q, reduction='none') + q.xlogy(q).sum(1)",
    ],
    "opd sampled_kl_loss": [
        SAMPLED + "return (log_p - log_q).detach() * log_p",
        SAMPLED + "return (log_p - log_q) ** 2 / 2",
        SAMPLED + "return (log_p - log_p.detach()).exp() * (log_p - log_q)",
    ],
    "grpo group_advantages": [
        """
result = {}
for group in groups:
    r = torch.tensor([e.reward - invalid_penalty * sum(not t.valid for t in e.turns) for e in group]).double()
    for episode, a in zip(group, (r - r.mean()) / (r.std(correction=0) + 1e-6)):
        result.update({turn: a for turn in episode.turns})
return result""",
    ],
    "grpo grpo_loss": [
        "return -torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)",
        "return -advantage * torch.where(advantage > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))",
    ],
    "gats opd_loss": ["return -g * ratio", "return (1 - ratio) * g", "return ratio * (ratio.log() - g)"],
    "gats teacher_weight": [
        """
if progress.withdrawn_at: return 0
recent = progress.recent_success
if cfg.schedule == "fixed": return 1
if cfg.schedule == "linear": weight = 1 - update / cfg.schedule_updates
else: weight = (progress.teacher_score - sum(recent) / max(len(recent), 1)) / progress.teacher_score
if weight <= 0 and (cfg.schedule == "linear" or len(recent) == cfg.window): progress.withdrawn_at = update
return max(weight, 0)""",
    ],
    "pi_selection contrast": [
        """
x = [[float(k.relu().mean()) for k in steps] for steps in rollouts]
pairs = [(i, s - 1) for i, steps in enumerate(error_steps) for s in steps]
gaps = [x[i][s] - fmean(y[s] for y in x if s < len(y)) for i, s in pairs]
return fmean(gaps) if gaps else None""",
    ],
    "pi_selection mixed_advantage": ["return torch.lerp(-k.clip(-20, 20), reward_advantage, grpo_weight)"],
    "ovcsd divergence": [
        """
for i, (a, b) in enumerate(zip(rescue[depth:], failure[depth:]), depth):
    if a[0] != b[0]: break
    if a[1] != b[1]: return i""",
    ],
    "ovcsd comparative_advantages": [
        """
result = defaultdict(int)
for site in sites:
    r = torch.tensor([1.0] + [0.0] * len(site.failures))
    for episode, a in zip([site.rescue, *site.failures], (r - r.mean()) / r.std(correction=0)):
        result[episode.turns[site.step]] = a.item()
return result""",
    ],
    "opd_evolver attribution": [
        """
values = {}
for m in {m for task in tasks for m in task.selected}:
    a = 0
    for group in {task.group for task in tasks}:
        offered = [task for task in tasks if task.group == group and m in dict(task.retrieved)]
        p = [task.success for task in offered if m in task.selected]
        u = [task.success for task in offered if m not in task.selected]
        if p and u: a += len(p) / len(offered) * (fmean(p) - fmean(u))
    values[m] = ALPHA[tier_of(m)] * confidence(sum(m in task.selected for task in tasks)) * (a if by_outcome else 1)
return values""",
    ],
    "opd_evolver forward_kl": [
        "return torch.where(teacher > -torch.inf, teacher.exp() * (teacher - student), 0).sum(1)",
        "return torch.nn.functional.kl_div(student, teacher.exp(), reduction='none').sum(1)",
    ],
}

REVERSE = "log_p.exp() * (log_p - log_q)"
SCORE = "(log_p - log_q).detach() * log_p"
WRONG = {
    "opd reverse_kl": [
        (REVERSE, "log_q.exp() * (log_q - log_p)", "other direction"),
        (f"({REVERSE})", "torch.nn.functional.kl_div(log_p, log_q.exp(), reduction='none')", "other direction"),
        (REVERSE, "log_p.exp() * (log_q - log_p)", "sign is flipped"),
        (REVERSE, "log_q.exp() * (log_p - log_q)", "wrong model"),
        (REVERSE, "log_p - log_q", "counts equally"),
        (REVERSE, "log_p * (log_p - log_q)", "weights are logarithms"),
        (REVERSE, "-log_p.exp() * log_q", "cross-entropy"),
        ("teacher_logits.log_softmax(-1)", "teacher_logits", "teacher's logits .* normalised"),
        ("student_logits.log_softmax(-1)", "student_logits", "student's logits .* normalised"),
        (".log_softmax(-1)", ".softmax(-1).log_softmax(-1)", "probabilities already"),
        (".log_softmax(-1)", ".softmax(-1)", "where log-probabilities"),
        (".log_softmax(-1)", ".log_softmax(0)", "which axis"),
        (".log_softmax(-1)", ".softmax(-1).log()", "not finite"),
        (".sum(-1)", ".sum(0)", "wrong axis"),
        (".sum(-1)", "", "for each id"),
        (".sum(-1)", ".sum(-1, keepdim=True)", r"shape \(3, 1\)"),
        (".sum(-1)", ".sum(-1).mean()", "one number for all"),
        (".sum(-1)", ".mean(-1)", "size of the vocabulary"),
        ("log_p.exp()", "log_p.exp().detach()", "values are right, but the gradient"),
        (f"({REVERSE}).sum(-1)", "kl_terms(log_p, log_q).sum(1)", "real kl_terms"),
    ],
    "opd forward_kl": [
        ("log_q.exp() * (log_q - log_p)", REVERSE, "other direction"),
        ("(log_q - log_p)", "-log_p", "cross-entropy"),
        (".sum(-1)", ".sum(-1).detach()", "values are right, but the gradient"),
    ],
    "opd sampled_kl_loss": [
        (SCORE, "log_p - log_q", "expected gradient is 0"),
        (SCORE, "(log_q - log_p).expm1() - (log_q - log_p)", "that of the forward KL"),
        (SCORE, "(log_q - log_p).detach() * log_p", "sign is flipped"),
        (SCORE, "(log_p - log_q) * log_p", "treats as a constant"),
        (SCORE, "(log_p - log_q) * log_p.detach()", "wrong factor"),
        (SCORE, "(log_p - log_q) * log_p.exp()", "does so again"),
        (SCORE, "(log_p - log_q).detach() * log_p.exp()", "already weighed"),
        (
            SCORE,
            "(student_logits.softmax(1) * (student_logits.log_softmax(1) - teacher_logits.log_softmax(1))).sum(1)",
            "reads more",
        ),
        ("teacher_logits.log_softmax(-1)", "teacher_logits", "normalised"),
        ("range(len(tokens))", ":", r"shape \(3, 3\)"),
    ],
    "grpo group_advantages": [
        ("correction=0", "correction=1", "n - 1"),
        ("r.std(correction=0)", "r.var(correction=0)", "variance"),
        ("r.std(correction=0)", "1", "not scaled"),
        ("r - r.mean()", "r.mean() - r", "sign is flipped"),
        ("r - r.mean()", "r", "not centred"),
        ("r.mean()", "r.repeat_interleave(torch.tensor([len(e.turns) for e in group])).mean()", "counts once"),
        ("in groups", "in [flatten(groups)]", "different tasks"),
        ("sum(not t.valid", "any(not t.valid", "taken once"),
        ("- invalid_penalty", "+ invalid_penalty", "raises the reward"),
        (" + 1e-6", "", "Equal rewards"),
        (".double()", "", "float32"),
        ("{turn: a", "{episode: a", "keys are `Turn`"),
    ],
    "grpo grpo_loss": [
        ("-torch.min", "torch.min", "sign is flipped"),
        ("torch.min", "torch.max", "takes the pessimistic"),
        ("-torch.min", "torch.max", "wrong sign, and"),
        (
            "(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)",
            "(ratio, ratio.clamp(1 - clip, 1 + clip)) * advantage",
            "only for positive",
        ),
        ("min(ratio * ", "min(ratio.clamp(1 - clip, 1 + clip) * ", "always clips"),
        (".clamp(1 - clip, 1 + clip)", "", "Nothing is clipped"),
        ("1 - clip, 1 + clip", "0.8, 1.2", "clips at 0.2"),
        ("1 - clip", "0.8", "should"),
        ("min(ratio *", "min(ratio.detach() *", "values are right, but their gradient"),
        ("return", "import gats; return gats.grpo_loss(ratio, advantage, clip)  #", "real grpo_loss, in gats.py"),
    ],
    "gats opd_loss": [
        ("-g", "g", "sign is flipped"),
        (" * ratio", "", "expected gradient is 0"),
        ("ratio", "ratio.detach()", "expected gradient is 0"),
        ("ratio", "ratio.log()", "Who sampled"),
        ("-g * ratio", "grpo_loss(ratio, g, 0.2)", "clipped"),
        ("-g * ratio", "(-g * ratio).mean()", "one number for all"),
    ],
    "gats teacher_weight": [
        ("if progress.withdrawn_at: return 0", "", "never comes back"),
        (") / progress.teacher_score", ")", "gap itself"),
        ("max(len(recent), 1)", "len(recent)", "ZeroDivisionError.*Before the first update"),
        ("max(len(recent), 1)", "cfg.window", "that there are so far"),
        ("weight <= 0", "weight < 0", "equals the teacher"),
        ("len(recent) == cfg.window", "True", "lucky start"),
        ("max(weight, 0)", "weight", "passed the teacher"),
        ("1 - update /", "1 - (update - 1) /", "one step at update 1"),
    ],
    "pi_selection contrast": [
        ("s - 1", "s", "count from 1"),
        ("k.relu()", "(-k).relu()", "the teacher likes"),
        ("k.relu()", "k.abs()", "approval as an objection"),
        ("k.relu()", "k", "cancels"),
        ("k.relu().mean()", "k.mean().relu()", "each token"),
        (".mean()", ".sum()", "added up"),
        ("if s < len(y)", "if s < len(y) and y is not x[i]", "leaves out the rollout itself"),
        ("y[s] for y in x if s < len(y)", "y[s] if s < len(y) else 0 for y in x", "has ended"),
        ("else None", "else 0.0", "E is None"),
    ],
    "pi_selection mixed_advantage": [
        ("-k.clip", "k.clip", "objects to"),
        ("torch.lerp", "-torch.lerp", "not a loss"),
        ("grpo_weight", "1 - grpo_weight", "exchanged"),
        ("-20, 20", "max=20", "both sides"),
    ],
    "ovcsd divergence": [
        ("), depth)", "))", "from the anchor"),
        ("return i", "return i + 1", "from 1"),
        ("break", "continue", "no later step"),
        ("a[0] != b[0]", "False", "cannot be compared"),
        ("a[0] != b[0]", "a[::2] != b[::2]", "What follows"),
    ],
    "ovcsd comparative_advantages": [
        ("correction=0", "correction=1", "sample's standard deviation"),
        ("r - r.mean()", "r.mean() - r", "sign is flipped"),
        ("defaultdict(int)", "{}", "KeyError.*in no site"),
        ("site.step", "0", "site's step"),
    ],
    "opd_evolver attribution": [
        ("fmean(p) - fmean(u)", "fmean(u) - fmean(p)", "sign is flipped"),
        (" - fmean(u)", "", "not subtracted"),
        ("len(p) / len(offered) * ", "", "share of tasks"),
        ("sum(m in task.selected", "sum(m in dict(task.retrieved)", "counts offers"),
        (" and m in dict(task.retrieved)", "", "not offered"),
        ("a +=", "a =", "types add up"),
        ("return values", "return {m: v for m, v in values.items() if v}", "even if it is 0"),
    ],
    "opd_evolver forward_kl": [
        ("teacher.exp() * (teacher - student)", "student.exp() * (student - teacher)", "other direction"),
        ("teacher > -torch.inf", "torch.tensor(True)", "probability is 0"),
        ("- student", "- student.detach()", "values are right, but the gradient"),
    ],
}
