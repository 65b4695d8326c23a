"""A way to make a random model's replies mean something in all four of OPD-Evolver's roles."""

import random
from contextlib import contextmanager
from unittest.mock import patch

from support import SMALL

from common.privileged import memory

EVOLVES = SMALL | {
    "max_turns": 2,
    "max_new_tokens": 3,
    "max_context": 4096,
    "minibatch_turns": 1000,
    "group_size": 1,
    "lora_rank": 0,
    "eval_temperature": 1.0,
    "embedder": "words",
    "stream_tasks": 24,
    "wave": 4,
    "retrieved": 2,
    "maintain_every": 12,
    "maintenance_turns": 2,
    "listed_records": 3,
}


def meaning(reply):
    """One JSON object for any role, which depends on the reply's text alone. At times there is none.

    The released runs were recorded with these very draws, so their order must stay.
    """
    draw = random.Random(reply)
    if draw.random() < 0.1:
        return {}

    labels = []
    for tier in ("tip", "skill", "tool", "trajectory", "note"):
        labels += [f"{tier}1", f"{tier}2"]
    given = {"use": draw.sample(labels, 5)}

    for name in ("tip", "tool", "lessons", "strategic"):
        note = {"key": f"train {draw.randrange(10)}", "body": f"NOTE{draw.randrange(99)}"}
        given[name] = [note] if draw.random() < 0.5 else []
    given["keep_trajectory"] = draw.random() < 0.1

    given["op"] = draw.choice(["lookup", "delete", "delete", "merge", "merge", "merge", "done"])
    given["query"] = "train 1"
    given["key"] = "merged"
    if given["op"] == "delete":
        given["id"] = draw.randint(1, 6)
    else:
        given["ids"] = draw.sample(range(1, 7), 2)
    return given


@contextmanager
def meaningful_replies():
    with patch.object(memory, "object_in", meaning):
        yield
