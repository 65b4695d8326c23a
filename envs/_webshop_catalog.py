"""WebShop's data files, and the index on disk that is built from them once and then shared by every process."""

import fcntl
import hashlib
import json
import math
import os
import random
import re
import shutil
import sqlite3
import sys
from array import array
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envs import NotInstalledError, UsageError
from envs.redaction import printable

_FORMAT = 1  # raise it whenever an index would come out differently
_DOWNLOADS = {  # the authors' files on Google Drive
    "items_shuffle_1000.json": "1EgHdxQ_YxqIQlvvq5iKlCrkEKR6-j0Ib",
    "items_ins_v2_1000.json": "1IduG0xl544V_A_jv3tHXC0kyFi7PnyBu",
    "items_shuffle.json": "1A2whVgOO0euk5O13n2iYDM0bQRkkRduB",
    "items_ins_v2.json": "1s2j6NgHljiZzQNL3veZaAiyW_qDEgBNi",
    "items_human_ins.json": "14Kb5SPBk_jfdLZ_CDBNitW98QLDlKR5O",
}
_CHUNK, _LARGEST_PRODUCT = 2**20, 2**24  # in characters
_HITS = 50


class Files(NamedTuple):
    products: Path
    attributes: Path
    human: Path


@dataclass(frozen=True)
class Product:
    asin: str
    title: str
    description: str
    bullets: list[str]
    prices: list[float]  # one, or the ends of a range
    options: dict[str, list[str]]
    category: str
    query: str  # the search that the authors found it with
    path: list[str]  # of categories, from broad to narrow
    attributes: list[str]
    synthetic: tuple[str, list[str]] | None  # an instruction and its attributes
    human: list[tuple[str, list[str], list[str]]]  # instructions, each with its attributes and options

    @property
    def price(self) -> float:
        return random.Random(f"price {self.asin}").uniform(self.prices[0], self.prices[-1])


@dataclass(frozen=True)
class Goal:
    target: Product
    wish: str  # the instruction without its price
    attributes: list[str]
    options: list[str] | list[tuple[str, str]]  # a human goal has values, a synthetic one names and values
    price_cap: float | None

    @property
    def text(self) -> str:
        return self.wish + (f", and price lower than {self.price_cap:.2f} dollars" if self.price_cap else "")


class Catalog:
    """An index, open for reading. Nothing of its size is held in a process's own memory."""

    def __init__(self, folder: Path) -> None:
        from envs import _webshop_search

        self._searcher = _webshop_search.Searcher(folder)
        self._products = _webshop_search.read_only(folder / "products.sqlite")
        self._asins = np.load(folder / "asins.npy", mmap_mode="r")
        # By whether they are human: for each goal in the upstream order, its product and its place among that one's.
        self.goals = {human: np.load(folder / f"goals_{human:d}.npy", mmap_mode="r") for human in (False, True)}
        self.search(self.product(0).title)  # SQLite notices damage only when it reads

    def product(self, row: int) -> Product:
        (record,) = self._products.execute("SELECT record FROM products WHERE row = ?", [row]).fetchone()
        return Product(**json.loads(record))

    def search(self, query: str) -> dict[str, int]:
        """The best products' rows by asin, best first."""
        return {self._asins[row].decode(): row for row in self._searcher.search(query, _HITS, self._asins)}

    def goal(self, number: int, human: bool) -> Goal:
        row, place = self.goals[human][number].tolist()
        product = self.product(row)
        if human:
            wish, attributes, values = product.human[place]
            return Goal(product, wish.strip("."), attributes, values, _price_cap(product, place))
        assert product.synthetic is not None
        wish, attributes = product.synthetic
        options: list[tuple[str, str]] = []
        for name in sorted(product.options, reverse=True):  # `place` counts the combinations, the last name fastest
            place, choice = divmod(place, len(product.options[name]))
            options.insert(0, (name, product.options[name][choice]))
        if options:
            wish += " with " + ", and ".join(f"{name}: {value}" for name, value in options)
        return Goal(product, wish, attributes, options, _price_cap(product, 0))


def find(full: bool) -> Files:
    folder = Path(os.environ.get("WEBSHOP_DATA") or "~/.cache/webshop").expanduser().resolve()
    size = "" if full else "_1000"
    names = (f"items_shuffle{size}.json", f"items_ins_v2{size}.json", "items_human_ins.json")
    if missing := [name for name in names if not (folder / name).is_file()]:
        commands = "".join(f"\n  gdown {_DOWNLOADS[name]} -O {name}" for name in missing)
        raise NotInstalledError(
            f"{folder} lacks {', '.join(missing)}. Set WEBSHOP_DATA to the folder that holds WebShop's files, "
            f"or run there:\n  pip install gdown{commands}"
        )
    return Files(*(folder / name for name in names))


@cache
def load(files: Files) -> Catalog:
    """Open the index of these files. The first process to come builds it, and the others wait."""
    # Reading 5 GB to hash them would delay every start.
    identity = [_FORMAT, *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files)]
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().resolve() / "cleanopd" / "webshop"
    folder = root / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    if not folder.is_dir():
        try:
            _build_once(files, folder)
        except (OSError, sqlite3.OperationalError) as error:
            raise UsageError(
                f"Cannot index {files.products} in {root}: {error}. To build elsewhere, set XDG_CACHE_HOME."
            ) from None
    try:
        return Catalog(folder)
    except (OSError, ValueError, EOFError, sqlite3.Error) as error:
        raise UsageError(f"WebShop's index is damaged ({error}). Delete {folder}, and it is built again.") from None


def _build_once(files: Files, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.is_dir():
            return
        print(printable(f"Indexing {files.products} in {folder}. This is done once."), file=sys.stderr, flush=True)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)  # a killed build leaves it
        partial.mkdir()
        try:
            _build(files, partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _build(files: Files, folder: Path) -> None:
    from envs import _webshop_search

    asins: list[bytes] = []
    goal_counts: dict[bool, list[int]] = {False: [], True: []}

    def texts() -> Iterator[str]:
        for row, (product, text) in enumerate(_products(files)):
            database.execute("INSERT INTO products VALUES (?, ?)", [row, json.dumps(vars(product))])
            asins.append(product.asin.encode())
            goal_counts[False].append(math.prod(map(len, product.options.values())) if product.synthetic else 0)
            goal_counts[True].append(len(product.human))
            yield text

    with closing(sqlite3.connect(folder / "products.sqlite")) as database, database:
        database.execute("PRAGMA page_size = 65536")  # a product is half of the usual page, and the rest would be lost
        database.execute("CREATE TABLE products (row INTEGER PRIMARY KEY, record TEXT)")
        _webshop_search.build(texts(), folder)
    np.save(folder / "asins.npy", np.array(asins))
    for human, counts in goal_counts.items():
        rows = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        order = array("i", range(len(rows)))
        random.Random(233).shuffle(order)  # the upstream seed, so a goal has the same number as there
        np.save(folder / f"goals_{human:d}.npy", np.stack([rows, places], axis=1).astype(np.int32)[np.asarray(order)])


def _products(files: Files) -> Iterator[tuple[Product, str]]:
    """The products that the upstream loader keeps, in its order, each with the text that search reads."""
    attributes, human, seen = _by_asin(files.attributes), _by_asin(files.human), set()
    for number, raw in enumerate(_stream(files.products), 1):
        try:
            if (asin := raw["asin"]) != "nan" and len(asin) <= 10 and asin not in seen:
                seen.add(asin)
                product = _product(raw, attributes.get(asin, {}), human.get(asin, []))
                options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in product.options.items())
                yield product, " ".join([product.title, product.description, *product.bullets[:1], options])
        except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
            others = f"its entry in {files.attributes.name} or {files.human.name}"
            raise _damaged(files.products, f"product {number}, or {others}, gives {error!r}") from None
    if not seen:
        raise _damaged(files.products, "it has no products")


def _product(raw: dict[str, Any], labels: dict[str, Any], human: list[dict[str, Any]]) -> Product:
    bullets = raw["small_description"]
    amounts = (raw.get("pricing") or "$100").split("$")[1:3]
    if not amounts:
        raise ValueError(f"no dollar sign in the price {raw['pricing']}")
    return Product(
        asin=raw["asin"],
        title=raw["name"],
        description=raw["full_description"],
        bullets=bullets if isinstance(bullets, list) else [bullets],
        prices=[float(re.sub(r"[^\d.]", "", amount)) for amount in amounts],
        options={
            name.lower(): [choice["value"].strip().replace("/", " | ").lower() for choice in choices]
            for name, choices in (raw["customization_options"] or {}).items()
            if choices is not None
        },
        category=raw["category"],
        query=raw["query"].lower().strip(),
        path=[part.strip() for part in raw["product_category"].split("\u203a")],
        attributes=labels.get("attributes", []),
        synthetic=(labels["instruction"], labels["instruction_attributes"]) if labels.get("instruction") else None,
        human=[
            (entry["instruction"], entry["instruction_attributes"], entry["instruction_options"])
            for entry in human
            if entry["instruction_attributes"]
        ],
    )


def _price_cap(product: Product, place: int) -> float | None:
    """The larger of two of the next four multiples of 10 above the price."""
    price = product.price
    above = [cap for cap in range(10, 1000, 10) if cap > price][:4]
    return max(random.Random(f"cap {product.asin} {place}").sample(above, 2)) if len(above) >= 2 else None


def _by_asin(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise _damaged(path, str(error)) from None
    if not isinstance(content, dict):
        raise _damaged(path, "it is not a JSON object")
    return content


def _stream(path: Path) -> Iterator[Any]:
    """The objects of a JSON list, one at a time. Streaming libraries refuse the NaN that the upstream loader takes."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text, at = file.read(_CHUNK).lstrip(), 1
            if not text.startswith("["):
                raise ValueError("it is not a JSON list")
            while True:
                at = gap.match(text, at).end()  # type: ignore[union-attr]  # it always matches
                if text.startswith("]", at):
                    return
                try:
                    item, at = decoder.raw_decode(text, at)
                except json.JSONDecodeError:  # most likely the chunk ends within this object
                    if len(text) - at > _LARGEST_PRODUCT or not (more := file.read(_CHUNK)):
                        raise ValueError(f"it is cut short or broken after {text[at : at + 60]!r}") from None
                    text, at = text[at:] + more, 0
                else:
                    yield item
    except ValueError as error:
        raise _damaged(path, str(error)) from None


def _damaged(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"{path} is not in WebShop's format: {cause}. To fetch it again: gdown {_DOWNLOADS[path.name]} -O {path.name}"
    )
