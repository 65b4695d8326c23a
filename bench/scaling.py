"""`python -m bench.scaling`: time and memory at ten times the turns, the group size or the vocabulary."""

import tempfile
from functools import partial

from transformers.utils import logging

from bench import synthetic
from common.episodes import Episode
from common.policy import Student
from common.sampling import TransformersSampler
from common.settings import Settings

_BASE = {"turns": 4, "group size": 4, "vocabulary": 15_000}
_REPLY = 16


def _sample(sampler: TransformersSampler, student: Student, episodes: list[Episode]) -> None:
    """Replace each reply by a sampled one, turn by turn. What came between two replies is the observation."""
    sampler.wake(student.weights())
    chats = [episode.turns[0].prompt for episode in episodes]
    for number in range(len(episodes[0].turns)):
        replies = [sampler.submit(slot, chat, 1.0, seed=slot + 1000 * number) for slot, chat in enumerate(chats)]
        while sampler.step():
            pass
        for slot, episode in enumerate(episodes):
            turn = episode.turns[number]
            turn.prompt, turn.reply = chats[slot], replies[slot].result()[0]
            chats[slot] = turn.prompt + turn.reply + turn.reply[::-1] * 3
    sampler.sleep()


def _metrics(turns: int, group_size: int, vocabulary: int) -> list[float]:
    config, episodes = synthetic.qwen_config("small", vocabulary), synthetic.episodes(2, group_size, turns)
    with tempfile.TemporaryDirectory() as folder:
        synthetic.save_model(folder, config)
        cfg = Settings(student=folder, max_new_tokens=_REPLY, micro_batch_tokens=2048, minibatch_turns=10_000)
        student, sampler = Student(cfg), TransformersSampler(cfg, vocabulary, stop_ids=[])
        sampling = synthetic.measure(partial(_sample, sampler, student, episodes))
        training = synthetic.measure(partial(synthetic.training_pass, student, episodes))
    tokens, flops = sum(map(len, synthetic.distinct_spans(episodes))), synthetic.training_flops(config, episodes)
    job = [tokens, synthetic.attended_pairs(episodes) / 1e6, flops / 1e9]
    return [*job, sampling[0], sampling[1] / 1e6, training[0], training[1] / 1e6]


def _main() -> None:
    logging.disable_progress_bar()
    job = "distinct tokens | million query-key pairs | GFLOPs to train"
    print(f"| | {job} | sampling, s | sampling, MB | training, s | training, MB |\n|---|{'--:|' * 7}")
    base = _metrics(*_BASE.values())
    print(f"| base | {' | '.join(f'{value:.{0 if value > 20 else 2}f}' for value in base)} |")
    for name in _BASE:
        grown = _metrics(*(_BASE | {name: 10 * _BASE[name]}).values())
        print(f"| 10x {name} | {' | '.join(f'{a / b:.1f}x' for a, b in zip(grown, base, strict=True))} |", flush=True)


if __name__ == "__main__":
    _main()
