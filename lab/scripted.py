"""A scripted writer of hints for chores, since the tiny models know no English: `--writer lab.scripted:write`.

It reads only the prompt that a model would get, and does what that asks as well as a fixed form can. So does
`--judge lab.scripted:judge`.
"""

import re

from envs.chores import JOBS
from lab._answers import WORKED
from pi_selection import REQUESTS


def write(prompt: str) -> str:
    attempts = [re.findall(r"Action: (.*)\nObservation: (.*)", text) for text in prompt.split("\n\nThis attempt ")[1:]]
    if "Chore: " not in prompt or not attempts:
        return ""  # it knows no other world
    right = [action for action, answer in attempts[0] if answer in WORKED]
    if prompt.endswith(REQUESTS["summary"]):
        return " ".join(f"It was right to {action}." for action in right) or "Nothing worked."
    if prompt.endswith(REQUESTS["skill"]):  # what other chores can use too: the machines, but no thing's places
        machines = [f"Always {action}." for action in right if action.startswith(JOBS)]
        return "\n".join(["Fetch it, do each job, and put it away. Never repeat a wrong guess.", *machines])
    if prompt.endswith(REQUESTS["checklist"]):  # only the step at which the failure was stuck
        wrong = [action for action, answer in attempts[1] if answer not in WORKED]
        stuck = min(len(attempts[1]) - len(wrong), len(right) - 1)
        section = "before_acting" if stuck == 0 else "before_finishing" if stuck == len(right) - 1 else "while_acting"
        orders = [f"{section}:", *(f"Be sure to {action}." for action in right[stuck : stuck + 1]), "pitfalls:"]
        return "\n".join([*orders, *(f"Do not {action}." for action in wrong[-2:])])
    return ""


def judge(prompt: str) -> str:
    """Blames the last two mistakes, where the attempt was stuck. The environment's rule takes the first two."""
    steps = re.findall(r"Action (\d+): .*\nObservation: (.*)", prompt)
    return "Steps: " + ", ".join([number for number, answer in steps if answer not in WORKED][-2:])
