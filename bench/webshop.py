"""`python -m bench.webshop`: what WebShop's index costs to build and to serve, on synthetic products. Linux only."""

import argparse
import itertools
import json
import os
import random
import resource
import string
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from envs import make

_FULL = 1_180_000


def _write_shop(folder: Path, count: int) -> None:
    """Like the real 1,000, a product has about 110 indexed words and 7 goals. Unread text brings it to 4.5 kB."""
    draw = random.Random(0)
    vocabulary = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(3, 9))) for _ in range(500_000)]
    zipf = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))

    def words(length: int) -> str:
        return " ".join(draw.choices(vocabulary, cum_weights=zipf, k=length))

    labels: dict[str, dict[str, object]] = {}
    shared = [words(20) for _ in range(4)]
    with (folder / "items_shuffle.json").open("w") as file:
        for row in range(count):
            asin, title, attribute = f"B{row:09d}", words(18), words(2)
            options = {name: [{"value": words(1)} for _ in range(4)] for name in ("color", "size") if row % 7 < 3}
            product: dict[str, object] = {"asin": asin, "name": title, "full_description": words(draw.randint(0, 136))}
            product |= {"small_description": [words(20), *shared], "customization_options": options}
            product |= {"pricing": "$9.99 - $29.99", "category": "garden", "query": words(2), "product_category": "All"}
            file.write(("," if row else "[") + json.dumps(product | {"product_information": "x" * 2800}))
            labels[asin] = {"attributes": [attribute]}
            if options:
                wish = f"Find me {' '.join(title.split()[:5])} with {attribute}"
                labels[asin] |= {"instruction": wish, "instruction_attributes": [attribute]}
        file.write("]")
    (folder / "items_ins_v2.json").write_text(json.dumps(labels))
    (folder / "items_human_ins.json").write_text("{}")


def _private_mb() -> float:
    """Memory that no other process can share: all but the mapped files."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024


def _build() -> dict[str, float]:
    env, before, started = make("webshop", {"full": True}), _private_mb(), time.process_time()
    env.reset("0")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"build, CPU seconds": time.process_time() - started, "build, peak MB": peak - before}


def _serve() -> dict[str, float]:
    """64 live slots, as in one rank."""
    import bm25s  # noqa: F401  # libraries do not grow with the shop, so they are left out
    import thefuzz.fuzz  # noqa: F401

    before, slots = _private_mb(), [make("webshop", {"full": True}) for _ in range(64)]
    searches = []
    for task in range(256):
        env = slots[task % len(slots)]
        env.reset(str(task))
        while action := env.expert():
            started = time.process_time()
            step = env.step(action)
            searches += [time.process_time() - started] * action.startswith("search")
            if step.done:
                break
    serving = _private_mb()
    splits = slots[0].splits()
    return {
        "serving 64 slots, private MB": serving - before,
        "a search, CPU ms": 1000 * sum(searches) / len(searches),
        "synthetic goals": sum(map(len, splits.values())),
        "their task ids, private MB": _private_mb() - serving,
    }


def _in_new_process(function: Callable[..., dict[str, float] | None], *arguments: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result() or {}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.webshop", description=__doc__)
    parser.add_argument("--products", type=int, default=100_000)
    count = parser.parse_args().products
    if count < 1000:
        parser.error("--products must be at least 1000")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(WEBSHOP_DATA=name, XDG_CACHE_HOME=name)
        _in_new_process(_write_shop, folder, count)
        metrics = {"data, MB": sum(path.stat().st_size for path in folder.glob("*.json")) / 2**20}
        metrics |= _in_new_process(_build)
        metrics["index on disk, MB"] = sum(path.stat().st_size for path in folder.glob("cleanopd/*/*/*")) / 2**20
        metrics |= _in_new_process(_serve)
    print(f"| | {count:,} products, measured | {_FULL:,}, linear extrapolation |\n|---|---|---|")
    for label, value in metrics.items():
        print(f"| {label} | {value:,.1f} | {value * _FULL / count:,.0f} |")


if __name__ == "__main__":
    main()
