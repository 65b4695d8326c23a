"""WebShop on a small shop written here, against worked pages and rewards, and on the real 1,000 products."""

import importlib.util
import itertools
import json
import math
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from envs import UsageError, make, webshop
from envs import _webshop_catalog as catalog
from envs.check import check

pytestmark = [
    pytest.mark.benchmark,
    pytest.mark.skipif(not importlib.util.find_spec("bm25s"), reason='needs pip install ".[webshop]"'),
]
PRODUCTS, LABELS, HUMAN = "items_shuffle_1000.json", "items_ins_v2_1000.json", "items_human_ins.json"
SHIRT, MUG = "B00000000S", "B00000000M"


def raw(asin, name, options=None, **changes):
    choices = {name: values and [{"value": value} for value in values] for name, values in (options or {}).items()}
    fields = {"asin": asin, "name": name, "full_description": "", "small_description": [""], "pricing": "$5.00"}
    fields |= {"customization_options": choices or "", "category": "garden", "query": "", "product_category": ""}
    return fields | changes


def small_shop():
    shirt = raw(
        SHIRT,
        "Linen Shirt for Sailors",
        {"Size": ["Small", "Large "], "Color": ["Red/White", "Navyblue", "Green"], "Fit": None},
        full_description="Woven by the sea.",
        small_description=["Machine Wash ", "Two pockets"],
        pricing="$12.50 - $18.00",
        category="fashion",
        average_rating=math.nan,
    )
    mug = raw(MUG, "Stone Mug", full_description="clay " * 2000, small_description="One bullet", pricing="$1,200.00")
    lamps = [raw(f"B0000000{n:02d}", "Desk Lamp", pricing="") for n in reversed(range(60))]
    dropped = [raw(SHIRT, "Second Shirt"), raw("nan", "Nameless Shirt"), raw("B0000000000", "Long Shirt")]
    labels = {"attributes": ["pure linen"], "instruction": "Find me shirts", "instruction_attributes": ["pure linen"]}
    wish = {"instruction": "a green shirt to wash.", "instruction_options": ["green"]}
    human = [wish | {"instruction_attributes": ["machine wash"]}, wish | {"instruction_attributes": []}]
    return {PRODUCTS: [*lamps[:2], shirt, mug, *dropped, *lamps[2:]], LABELS: {SHIRT: labels}, HUMAN: {SHIRT: human}}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    catalog.load.cache_clear()
    return tmp_path / "cache" / "cleanopd" / "webshop"


@pytest.fixture
def data(tmp_path, monkeypatch):
    (folder := tmp_path / "my data?").mkdir()
    monkeypatch.setenv("WEBSHOP_DATA", str(folder))
    for name, content in small_shop().items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture
def real():
    try:
        return catalog.find(full=False)
    except UsageError as error:
        pytest.skip(str(error))


def start(wish="color: green, and size: large", **arguments):
    env = make("webshop", {"admissible": False} | arguments)
    env.reset(next(task for task in map(str, range(6)) if wish in env.goal(task, "")))
    return env


def roll_out(env, *actions):
    return [env.step(action) for action in actions][-1]


def follow_expert(env):
    for _ in range(env.max_turns):
        step = env.step(env.parse(env.reply(env.expert())))
        assert step.valid
        if step.done:
            return step


def test_pages(data):
    env = start()
    head, back = ["Instruction:", env._goal.text], "Back to Search"
    item = [back, "< Prev", "size", "small", "large", "color", "red | white", "navyblue", "green"]
    item += ["Linen Shirt for Sailors", "Price: $12.5 to $18.0", "Rating: N.A."]
    item += ["Description", "Features", "Reviews", "Buy Now"]
    results = [back, "Page 1 (Total results: 1)", "Next >", SHIRT, "Linen Shirt for Sailors", "$12.5 to $18.0"]
    for action, parts in [
        ("search[Shirts]", results),
        (f"click[{SHIRT}]", item),
        ("click[green]", item),
        ("click[Description]", [back, "< Prev", "Woven by the sea."]),
        ("click[< prev]", item),
        ("click[features]", [back, "< Prev", "Machine Wash", "Two pockets"]),
        ("click[< prev]", item),
        ("click[reviews]", [back, "< Prev"]),
        ("click[< prev]", item),
        ("click[< prev]", results),
        ("click[next >]", [back, "Page 2 (Total results: 1)", "< Prev", "Next >"]),
        ("search[the pockets]", [back, "Page 1 (Total results: 0)", "Next >"]),  # only the first bullet is indexed
    ]:
        step = env.step(action)
        assert (step.observation.split(" [SEP] "), step.valid, step.done) == (head + parts, True, False)
    assert env.step("click[back to search]").observation.split(" [SEP] ") == ["WebShop", *head, "Search"]


def test_results_are_paged_and_ties_go_by_asin(data):
    env = start(admissible=True)
    page, actions = roll_out(env, "search[lamp]", "click[next >]").observation.split("\nAdmissible actions: ")
    asins = [f"B0000000{n}" for n in range(10, 20)]
    listing = [part for asin in asins for part in (asin, "Desk Lamp", "$100.0")]
    assert page.split(" [SEP] ")[3:] == ["Page 2 (Total results: 50)", "< Prev", "Next >", *listing]
    assert actions == ", ".join(f"click[{label.lower()}]" for label in ["back to search", "< prev", "next >", *asins])
    assert not env.step("click[b000000009]").valid


def test_long_text_is_cut(data):
    page = roll_out(start(), "search[mug]", f"click[{MUG}]", "click[description]").observation
    assert page.split(" [SEP] ")[-1] == ("clay " * 800).strip()


@pytest.mark.parametrize(
    "action",
    [
        "",
        "buy",
        "click[]",
        "search[]",
        "click[search]",
        "click[next >]",
        "click[\0]",
        "click[\ud800]",
        f"search[{'a ' * 50_000}]",
    ],
    ids=range(9),
)
def test_an_invalid_action_changes_nothing(data, action):
    env = start()
    before = roll_out(env, "search[shirt]", f"click[{SHIRT}]", "click[green]", "click[large]")
    assert env.step(action) == replace(before, valid=False)
    assert env.step("click[buy now]").success


@pytest.mark.parametrize("query", ["<r> shirt", "<a> shirt", "shirt\0 \ud800", "shirt' OR 1=1 --", "[shirt] {0} %s"])
def test_a_query_is_only_words(data, query):
    assert f"(Total results: 1) [SEP] Next > [SEP] {SHIRT}" in start().step(f"search[{query}]").observation


@pytest.mark.parametrize(
    ("clicks", "score"),  # of one attribute, two options and the price
    [
        ([], 2 / 4),
        (["green"], 3 / 4),
        (["green", "large"], 1),
        (["green", "large", "small"], 3 / 4),
        (["green", "large", "features", "< prev"], 1),
        (["green", "large", "< prev", SHIRT], 2 / 4),
    ],
)
def test_options_count_until_the_product_is_left(data, clicks, score):
    step = roll_out(start(), "search[shirt]", *(f"click[{label}]" for label in [SHIRT, *clicks, "Buy Now"]))
    assert (step.score, step.success, step.done) == (score, score == 1, True)


def test_the_official_bug_with_colours_is_kept_for_synthetic_goals(data):
    env = start("color: navyblue, and size: large")
    assert follow_expert(env).score == 3 / 4
    as_human = replace(env._goal, options=["navyblue", "large"])
    assert webshop._score(as_human, as_human.target, ["sky blue", "large"], webshop._words) == 1


ELEVEN = "ant bee cat dog elk fox gnu hen ibis jay kiwi"


@pytest.mark.parametrize(
    ("changes", "score"),
    [
        ({}, 1),
        ({"prices": [20.0]}, 1),
        ({"prices": [20.01]}, 1 / 2),
        ({"attributes": ["linen, pure and fine"]}, 1),
        ({"attributes": ["pure wool"]}, 1 / 2),
        ({"attributes": [], "bullets": ["Of PURE", "linen"]}, 1),
        ({"attributes": [], "description": "Pure linen."}, 1),
        ({"title": "the yak's 3"}, 0),
        ({"title": "ant"}, 0.1),  # 1 of 11 words
        ({"title": "ant bee"}, 1),
        ({"title": "ant bee", "query": "other"}, 0.5),
        ({"title": "ant bee", "query": "other", "path": ["c", "a"]}, 1),
        ({"title": "ant bee", "query": "other", "path": ["a", "z"]}, 0.5),
        ({"title": "ant bee cat", "query": "other"}, 1),
    ],
)
def test_worked_rewards(data, changes, score):
    target = replace(start()._goal.target, title=f"The {ELEVEN}'s 3", path=["a", "b", "c"])
    goal = catalog.Goal(target, "", ["pure linen"], [], 20)
    assert webshop._score(goal, replace(target, **{"path": []} | changes), [], webshop._words) == score


def test_spacy_nouns_are_used_if_asked_for(data, monkeypatch):
    """The tagger here finds one noun, which the shirt and the mug share."""
    tags = [SimpleNamespace(text="Ware", pos_="PROPN")]
    monkeypatch.setattr(webshop, "_tagger", lambda: lambda title: [*tags, SimpleNamespace(text=title, pos_="ADJ")])
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    purchase = ("search[lamp]", "click[b000000000]", "click[buy now]")
    for spacy_nouns, score in ((True, 1 / 4), (False, 0)):
        env = start(spacy_nouns=spacy_nouns)
        env._goal = replace(env._goal, price_cap=None)
        assert roll_out(env, *purchase).score == score


def test_goals_are_numbered_as_upstream_does(data):
    pairs = itertools.product(["red | white", "navyblue", "green"], ["small", "large"])
    wishes = [f"Find me shirts with color: {colour}, and size: {size}" for colour, size in pairs]
    random.Random(233).shuffle(wishes)
    env = make("webshop")
    goals = [env.goal(str(task), "").split(", and price lower than ") for task in range(6)]
    assert [wish for wish, _ in goals] == wishes
    assert {cap for _, cap in goals} in ({"30.00 dollars"}, {"40.00 dollars"}, {"50.00 dollars"})
    for task in ("6", "-1", "x", "²"):
        with pytest.raises(UsageError, match="from 0 to 5"):
            env.reset(task)


def test_prices_and_caps(data):
    shirt = start()._goal.target
    shirts = [replace(shirt, asin=str(number)) for number in range(600)]
    assert 12.5 <= min(p.price for p in shirts) < 12.7 < 17.8 < max(p.price for p in shirts) <= 18
    caps = [catalog._price_cap(product, 0) for product in shirts]  # the larger of two of 20, 30, 40 and 50
    assert [caps.count(cap) for cap in (30, 40, 50)] == pytest.approx([100, 200, 300], abs=35)
    assert [catalog._price_cap(replace(shirt, prices=[price]), 0) for price in (979.0, 980.0)] == [990, None]


def test_human_goals(data):
    env = make("webshop", {"human_goals": True, "split_by_product": True, "reasoning": False})
    assert env.splits() == {"train": ["0"]}  # the other has no attributes
    assert "Instruction: [SEP] a green shirt to wash, and price" in env.reset("0")
    assert follow_expert(env).success
    with pytest.raises(UsageError, match="all are held out"):
        make("webshop", {"human_goals": True}).splits()


def test_the_expert_recovers_from_any_page(data):
    draw = random.Random(0)
    for _ in range(30):
        env = start()
        env.step(f"search[{draw.choice(['shirt', 'lamp shirt', 'mug'])}]")
        for _ in range(draw.randrange(6)):
            if labels := [label for label in env._labels() if label != "buy now"]:
                env.step(f"click[{draw.choice(labels)}]")
        assert follow_expert(env).success


def test_words_are_analysed_as_lucene_does():
    from envs._webshop_search import _WORD, stem

    text = "the men's xs t-shirts, 3.5mm 1,000 assembly technology u.s. cables★ 漢字"
    roots = "men xs t shirt 3.5mm 1,000 assembl technolog u. cabl ★ 漢 字"
    assert [root for root in map(stem, _WORD.findall(text)) if root] == roots.split()


def test_scores_are_lucenes(tmp_path):
    import bm25s

    from envs import _webshop_search

    draw, words = random.Random(0), [f"w{n}" for n in range(40)]
    stored = {3: 3, 24: 24, 39: 39, 41: 40, 59: 56, 100: 96, 300: 280}  # lengths, and what one byte keeps of them
    texts = [draw.choices(words, k=length) for length in list(stored) * 3]
    _webshop_search.build(map(" ".join, texts), tmp_path)
    mean = sum(map(len, texts)) / len(texts)

    def score(word, text):
        holders, count = sum(word in other for other in texts), text.count(word)
        idf = math.log(1 + (len(texts) - holders + 0.5) / (holders + 0.5))
        return idf * count / (count + 0.9 * (0.6 + 0.4 * stored[len(text)] / mean))

    query = ["w1", "w2", "w2", "w7"]
    expected = [sum(score(word, text) for word in query) for text in texts]
    assert bm25s.BM25.load(tmp_path).get_scores(query) == pytest.approx(expected, rel=1e-5)
    rows = np.arange(len(texts))
    best = sorted(rows, key=lambda row: -expected[row])[:10]
    assert _webshop_search.Searcher(tmp_path).search(" ".join(query), 10, rows) == best


@pytest.mark.parametrize("chunk", [7, 1000])
def test_files_are_streamed_however_they_were_saved(data, monkeypatch, chunk):
    monkeypatch.setattr(catalog, "_CHUNK", chunk)
    products = [raw("A", 'é ] }, "'), raw("B", "[{")]
    for name, content in (small_shop() | {PRODUCTS: products}).items():
        text = "\n" + json.dumps(content, indent=2, ensure_ascii=False) + "\n\n"
        (data / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert list(catalog._stream(data / PRODUCTS)) == products
    assert list(catalog.load(catalog.find(full=False)).search("é")) == ["A"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (PRODUCTS, json.dumps(small_shop()[PRODUCTS])[:-1], "cut short"),
        (PRODUCTS, json.dumps(small_shop()[PRODUCTS])[:500], "cut short"),
        (PRODUCTS, "<html>Quota exceeded", "not a JSON list"),
        (PRODUCTS, "[]", "no products"),
        (PRODUCTS, '[{"asin": "A"}]', "product 1"),
        (PRODUCTS, json.dumps([raw("A", "a"), raw("B", None)]), "product 2"),
        (LABELS, "[]", "not a JSON object"),
        (HUMAN, "", "Expecting value"),
    ],
    ids=range(8),
)
def test_a_damaged_file_is_named_and_leaves_no_index(data, cache, name, content, cause):
    (data / name).write_text(content)
    with pytest.raises(UsageError, match=f"{name} is not in WebShop's format: .*{cause}.*gdown"):
        make("webshop").splits()
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


def test_what_is_missing_is_named(data, monkeypatch):
    with pytest.raises(UsageError, match=r"gdown \S+ -O items_shuffle.json\n  gdown \S+ -O items_ins_v2.json$"):
        make("webshop", {"full": True})
    with pytest.raises(UsageError, match="human_goals must be true or false"):
        make("webshop", {"human_goals": "yes"})
    monkeypatch.setenv("XDG_CACHE_HOME", str(data / HUMAN))
    with pytest.raises(UsageError, match="set XDG_CACHE_HOME"):
        make("webshop").splits()
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "en_core_web_sm")
    with pytest.raises(UsageError, match="spacy download en_core_web_sm"):
        make("webshop", {"spacy_nouns": True})
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"\[webshop\]"):
        make("webshop")


def test_ranks_build_one_index_and_agree(data, cache):
    code = "from envs import make; print(make('webshop').reset('3'))"
    options = {"cwd": Path(__file__).parent.parent, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    ranks = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(3)]
    pages, messages = zip(*(rank.communicate(timeout=300) for rank in ranks), strict=True)
    assert "".join(messages).count("Indexing") == 1
    assert set(pages) == {make("webshop").reset("3") + "\n"}
    assert sorted(path.suffix for path in cache.iterdir()) == ["", ".lock"]
    assert len(list(data.iterdir())) == 3


def test_the_index_follows_the_data_and_survives_a_killed_build(data, cache):
    def hits():
        catalog.load.cache_clear()
        return list(catalog.load(catalog.find(full=False)).search("mug"))

    assert hits() == [MUG]
    (index,) = [path for path in cache.iterdir() if path.is_dir()]
    index.rename(index.with_suffix(".partial"))
    assert hits() == [MUG]
    (index / "words.sqlite").write_bytes(b"")
    with pytest.raises(UsageError, match=f"Delete {index}"):
        hits()
    (data / PRODUCTS).write_text(json.dumps([raw("NEW", "Mug")]))
    assert hits() == ["NEW"]


def test_real_splits(real):
    official, env = make("webshop").splits(), make("webshop", {"split_by_product": True})
    numbers = list(map(str, range(6910)))
    assert official == {"train": numbers[1500:], "dev": numbers[500:1500], "test": numbers[:500]}
    splits = env.splits()
    assert sorted(itertools.chain(*splits.values()), key=int) == numbers
    targets = [{env._goal_of(task).target.asin for task in tasks} for tasks in splits.values()]
    assert len(targets) == 3 and sum(map(len, targets)) == len(set.union(*targets)) == 415


def test_the_expert_fails_only_real_goals_that_no_choice_of_options_solves(real):
    env, failed = make("webshop"), []
    for task in map(str, range(500)):
        env.reset(task)
        failed += [] if follow_expert(env).success else [env._goal]
    assert len(failed) == 20  # as many as the upstream scorer refuses when given the very target and options
    for goal in failed:
        values = list(itertools.chain(*goal.target.options.values()))
        assert webshop._score(goal, goal.target, values, webshop._words) < 1


def test_the_check_passes_on_real_data(real):
    assert check("webshop", {}, 10)
