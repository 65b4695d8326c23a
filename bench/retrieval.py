"""`python -m bench.retrieval`: milliseconds to search a large memory on the CPU, with a record added before each."""

import argparse
import time
from statistics import median

import torch
import torch.nn.functional as F

from common.privileged.embedding import embedder
from common.privileged.memory import Memory, Record


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.retrieval", description=__doc__)
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=1024, help="of the random vectors; Qwen3-Embedding-0.6B has 1024")
    parser.add_argument("--embedder", help="also time this model on one query")
    given = parser.parse_args()
    tiers = ("tip", "skill", "tool", "trajectory")
    stored = [Record(tiers[id % 4], f"key {id}", id=id) for id in range(1, given.records + 1)]
    memory = Memory(lambda texts: F.normalize(torch.randn(len(texts), given.width)), stored)
    for batch_size in (1, 30):
        times = []
        for repeat in range(21):
            memory.add(Record("tip", f"new {batch_size} {repeat}"))
            started = time.perf_counter()
            memory.nearest(["a query"] * batch_size, 3, 0.0, by_tier=True)
            times.append(1000 * (time.perf_counter() - started) / batch_size)
        print(f"a batch of {batch_size}: {median(times[1:]):.1f} ms a query (at most {max(times[1:]):.1f})")
    if given.embedder:
        embed, times = embedder(given.embedder), []
        for _ in range(21):
            started = time.perf_counter()
            embed(["Your task is to: put a clean mug in the coffee machine.\nclean"])
            times.append(1000 * (time.perf_counter() - started))
        print(f"embedding a query: {median(times[1:]):.1f} ms")


if __name__ == "__main__":
    main()
