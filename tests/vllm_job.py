"""What test_vllm.py runs in processes of their own, since a process can hold only one engine: gats.py, watched."""

import json
from dataclasses import replace
from pathlib import Path

import gats
from common import ranks
from common.episodes import turns_of
from common.rollouts import Player
from common.run import main

roll_out = Player.play


def watched(player, tasks, group_size, key, *rest):
    groups = roll_out(player, tasks, group_size, key, *rest)
    if key == 1:
        again = roll_out(player, tasks, group_size, key)
        other = roll_out(replace(player, cfg=replace(player.cfg, seed=1)), tasks, group_size, key)
        record = [
            [[turn.reply for turn in turns_of([e])] for group in g for e in group] for g in (groups, again, other)
        ]
        if ranks.RANK == 0:
            Path(player.cfg.out, "samples.json").write_text(json.dumps(record))
    return groups


if __name__ == "__main__":
    Player.play = watched
    main(gats.train, gats.Config, gats.LAPTOP)
