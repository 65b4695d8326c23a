"""WebShop's search. Upstream runs Lucene on a JVM; this follows its analysis of English and its BM25, on bm25s."""

import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache
from pathlib import Path

import bm25s
import numpy as np
import regex
import Stemmer
from bm25s.stopwords import STOPWORDS_EN

_K1, _B = 0.9, 0.4
_STOP_WORDS = frozenset(STOPWORDS_EN)  # the same 33 as Lucene's
_STEMMER = Stemmer.Stemmer("porter", 0)
# Unicode's word boundaries: "3.5mm" and "men's" are one word each, and so is each emoji or Chinese character.
_RUN = r"[\p{WB=ALetter}\p{WB=Numeric}][\p{WB=ALetter}\p{WB=Numeric}_]*"
_IN_WORD = r"(?<=\p{WB=ALetter})[\p{WB=MidLetter}\p{WB=MidNumLet}'](?=\p{WB=ALetter})"
_IN_NUMBER = r"(?<=\d)[\p{WB=MidNum}\p{WB=MidNumLet}'](?=\d)"
# Lucene's emoji include stars, hands and notes that Unicode has since dropped from its list.
_SYMBOL = r"[\p{Extended_Pictographic}\u2605\u2607-\u2612\u2614-\u2685\u2765-\u2767\p{L}]\ufe0f?"
_WORD = regex.compile(f"{_RUN}(?:(?:{_IN_WORD}|{_IN_NUMBER}){_RUN})*|{_SYMBOL}")


def stem(word: str) -> str | None:
    """What a lower-case word is indexed as, or None for a stop word."""
    word = word.removesuffix("'s").removesuffix("\u2019s")
    if word in _STOP_WORDS:
        return None
    # Lucene has three changes that Porter made after his paper: short words, "-bly" and "-logy".
    if len(word) <= 2:
        return word
    root = _STEMMER.stemWord(word)
    if root.endswith("bli"):
        return _STEMMER.stemWord(root[:-1] + "e")
    return root[:-1] if root.endswith("logi") else root


class _Document:
    """Word ids that give their length as Lucene stores it, in one byte: beyond 24, only four bits are kept."""

    __slots__ = ("ids",)

    def __init__(self, ids: Iterable[int]) -> None:
        self.ids = array("i", ids)

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def __len__(self) -> int:
        excess = max(len(self.ids) - 24, 0)
        return len(self.ids) - excess % 2 ** max(excess.bit_length() - 4, 0)


def build(texts: Iterable[str], folder: Path) -> None:
    vocabulary: dict[str, int] = {}

    @cache
    def word_id(word: str) -> int | None:
        return None if (root := stem(word)) is None else vocabulary.setdefault(root, len(vocabulary))

    documents = [_Document(i for i in map(word_id, _WORD.findall(text.lower())) if i is not None) for text in texts]
    word_id.cache_clear()
    # Lucene divides a rounded length by the mean of the exact ones, and bm25s by the mean of those that it is given.
    slope = _K1 * _B * sum(map(len, documents)) / sum(len(document.ids) for document in documents)
    k1 = _K1 * (1 - _B) + slope
    index = bm25s.BM25(k1=k1, b=slope / k1, method="lucene")
    index.index((documents, vocabulary), create_empty_token=False, show_progress=False)
    index.save(folder, show_progress=False)
    # As a dictionary, the vocabulary would cost every process its own copy.
    with closing(sqlite3.connect(folder / "words.sqlite")) as database, database:
        database.execute("CREATE TABLE words (word TEXT PRIMARY KEY, id INTEGER) WITHOUT ROWID")
        database.executemany("INSERT INTO words VALUES (?, ?)", sorted(vocabulary.items()))


class Searcher:
    def __init__(self, folder: Path) -> None:
        self._index = bm25s.BM25.load(folder, mmap=True, load_vocab=False, show_progress=False)
        self._words = read_only(folder / "words.sqlite")

    def search(self, query: str, count: int, tie_order: np.ndarray) -> list[int]:
        """The numbers of the best texts that share a word with the query. The lower `tie_order` wins a tie."""
        roots = map(stem, _WORD.findall(query.lower()))
        ids = [i for root in roots for (i,) in self._words.execute("SELECT id FROM words WHERE word = ?", [root])]
        scores = self._index.get_scores_from_ids(ids)
        hits = np.flatnonzero(scores)
        if len(hits) > count:
            hits = hits[scores[hits] >= np.partition(scores[hits], -count)[-count]]
        return hits[np.lexsort((tie_order[hits], -scores[hits]))][:count].tolist()


def read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True, check_same_thread=False)
