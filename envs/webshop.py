"""WebShop: find and buy the product that an instruction describes. Our own pages and reward over the upstream data.

Upstream renders HTML with Flask and strips it to text again. Here a page is written straight from the state, which is
only a goal, a search, a page number, a product and the chosen options.

The splits are upstream's, in which most test products also occur in training; `split_by_product` holds out products
instead. `full` with `human_goals` is the official benchmark. Unlike upstream, prices are seeded, tasks are drawn
evenly, and a title's nouns are any words but stop words. That changes about 3% of scores, and changed no success in a
comparison; `spacy_nouns` gives upstream's. For 7% of the synthetic goals, even the target scores below 1, since we keep
a bug in the official reward. The first start builds an index under $XDG_CACHE_HOME/cleanopd/webshop, which may be
deleted. For all products, expect about 3 GB of disk, and 6 GB of memory to build it (extrapolated).
"""

import importlib.util
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from envs import Step, UsageError, require_packages
from envs import _webshop_catalog as _catalog
from envs._expert import WithThought

_INSTRUCTIONS = (
    "Buy the product that the instruction describes, in an online shop, one action a turn. `search[words]` searches, "
    "and `click[label]` presses a button, a product's code or an option on the page. Parts of a page are separated by "
    "[SEP]. Choose a product's options before `click[buy now]`, which ends the task."
)
# These end the first observation: a small model follows only what it has just read.
_ASK_REASONING = "Reason briefly in <think> </think> tags, then give one action in <action> </action> tags."
_ASK_BARE = "Reply with one action, such as:\nsearch[blue cotton shirt]"
_GENERAL_SKILLS = (
    "Search for the kind of product, its attributes and its options. Leave the price out: search does not read it.",
    "Open the first result of the right kind whose price is below the limit. Options are often missing from a title.",
    "Click one value for each option that the instruction names, exactly as the page spells it.",
    "A chosen option is not marked, and the page stays the same. Do not click it again.",
    "Going back to the results forgets the options. Description and Features do not.",
    "If the product lacks a wanted option, `click[< prev]` and try the next. Do not repeat a search.",
    "Buy before the turns run out: without a purchase nothing counts.",
)
_SKILLS = {
    "fashion": "Clothes and shoes nearly always need a colour and a size, and some a fit. Mind men's and women's.",
    "beauty": "Ingredients and skin or hair types are often only under Features. Scent and size may be options.",
    "grocery": "Put dietary claims such as gluten free in the search. Flavour and pack size may be options.",
    "electronics": "Tell a device from its cases and cables. Length, capacity and style may be options.",
    "garden": "Put the material and the room in the search. Match dimensions among the options digit by digit.",
}
_COMMAND = re.compile(r"(search|click)\[(.+)\]")
_PAGE_SIZE = 10
_CLOSE = 85  # two texts match if their similarity, out of 100, is above this
_LONGEST_ACTION, _LONGEST_TEXT = 1000, 4000  # in characters; the text is a description or all the features
_COLOURS = (  # the upstream list
    "alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo "
    "caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream "
    "crystal dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather "
    "indigo ivory ivy khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha "
    "multicolor mushroom mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal "
    "rust sand sapphire seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise "
    "violet walnut wheat white wine yellow"
)


class Webshop(WithThought):
    """`full` takes all products in place of the first 1,000, and `human_goals` the instructions that people wrote.
    `split_by_product` keeps held-out products out of training, and `spacy_nouns` scores titles with upstream's tagger.
    `reasoning` asks for think and action tags, and `admissible` lists the possible clicks after each page."""

    instructions = _INSTRUCTIONS
    max_turns = 15
    context = 16384  # a page can take a thousand tokens

    def __init__(
        self,
        full: bool = False,
        human_goals: bool = False,
        split_by_product: bool = False,
        spacy_nouns: bool = False,
        reasoning: bool = True,
        admissible: bool = True,
    ):
        require_packages("webshop", "bm25s", "Stemmer", "thefuzz", "regex")
        if spacy_nouns and not all(map(importlib.util.find_spec, ("spacy", "en_core_web_sm"))):
            raise UsageError("spacy_nouns needs a model. Run: pip install spacy && spacy download en_core_web_sm")
        self._files = _catalog.find(full)
        self._human, self._by_product, self._nouns = human_goals, split_by_product, _nouns if spacy_nouns else _words
        self._reasoning, self._admissible = reasoning, admissible

    @property
    def _shop(self) -> _catalog.Catalog:
        return _catalog.load(self._files)

    def splits(self) -> dict[str, list[str]]:
        rows = self._shop.goals[self._human][:, 0]
        numbers = np.arange(len(rows))
        if self._by_product:  # the file's order is random, so every tenth product is a fair sample
            test, dev = rows % 10 == 0, rows % 10 == 1
        else:
            test, dev = numbers < 500, (numbers >= 500) & (numbers < 1500)
        masks = {"train": ~(test | dev), "dev": dev, "test": test}
        if not masks["train"].any():
            raise UsageError(
                f"These files have {len(rows)} goals, and all are held out. In --env_args, set full (most human goals "
                "need it) or split_by_product to true."
            )
        return {split: list(map(str, numbers[mask].tolist())) for split, mask in masks.items() if mask.any()}

    def reset(self, task: str) -> str:
        self._goal = self._goal_of(task)
        self._page = "start"
        return f"{self._observation()}\n{_ASK_REASONING if self._reasoning else _ASK_BARE}"

    def step(self, action: str) -> Step:
        command = _COMMAND.match(action.strip().lower()) if len(action) <= _LONGEST_ACTION else None
        if command is None or (command[1] == "click" and command[2] not in self._labels()):
            return Step(self._observation(), valid=False, score=0.0)
        if command[1] == "search":  # from any page, as in the upstream shop
            self._page, self._hits, self._number = "results", self._shop.search(command[2]), 1
        elif command[2] == "buy now":
            score = _score(self._goal, self._product, list(self._chosen.values()), self._nouns)
            return Step(f"You bought {self._product.asin}.", done=True, success=score == 1, score=score)
        else:
            self._click(command[2])
        return Step(self._observation(), score=0.0)

    def task_type(self, task: str) -> str:
        return self._goal_of(task).target.category

    def goal(self, task: str, opening: str) -> str:
        return self._goal_of(task).text

    def skills(self, task: str) -> str:
        advice = (*_GENERAL_SKILLS, _SKILLS.get(self.task_type(task)))
        return "\n".join(f"- {skill}" for skill in advice if skill)

    def expert(self) -> str | None:
        """It knows the target, but searches for its title only if the instruction does not bring it up."""
        target = self._goal.target
        if self._page not in ("start", "results") and self._product.asin == target.asin:
            if self._page != "item":
                return "click[< prev]"
            missing = [value for value in _best_options(self._goal) if value not in self._chosen.values()]
            return f"click[{missing[0] if missing else 'buy now'}]"
        if self._page == "results" and target.asin in self._hits:
            number = list(self._hits).index(target.asin) // _PAGE_SIZE + 1
            if number == self._number:
                return f"click[{target.asin.lower()}]"
            return "click[next >]" if number > self._number else "click[< prev]"
        for text in (self._goal.wish, target.title):
            query = " ".join(text.lower().split())[: _LONGEST_ACTION - len("search[]")]
            if target.asin in self._shop.search(query):
                return f"search[{query}]"
        return None

    def _goal_of(self, task: str) -> _catalog.Goal:
        count = len(self._shop.goals[self._human])
        if not (re.fullmatch("[0-9]{1,10}", task) and int(task) < count):
            raise UsageError(f"No WebShop task '{task}'. Tasks are numbered from 0 to {count - 1}.")
        return self._shop.goal(int(task), self._human)

    def _click(self, label: str) -> None:
        if label == "back to search":
            self._page = "start"
        elif self._page == "results" and label in ("< prev", "next >"):
            self._number += 1 if label == "next >" else -1
        elif self._page == "results":
            self._page, self._product = "item", self._shop.product(self._listed()[label])
            self._chosen: dict[str, str] = {}
        elif label == "< prev":
            self._page = "results" if self._page == "item" else "item"
        elif label in ("description", "features", "reviews"):
            self._page = label
        else:
            self._chosen[_option_names(self._product)[label]] = label

    def _listed(self) -> dict[str, int]:
        """The rows of the products on this page of results, by label."""
        hits = list(self._hits.items())[(self._number - 1) * _PAGE_SIZE : self._number * _PAGE_SIZE]
        return {asin.lower(): row for asin, row in hits}

    def _labels(self) -> list[str]:
        """What can be clicked."""
        if self._page == "start":
            return []
        if self._page == "results":
            return ["back to search", *["< prev"] * (self._number > 1), "next >", *self._listed()]
        item = ["description", "features", "reviews", "buy now", *_option_names(self._product)]
        return ["back to search", "< prev", *(item if self._page == "item" else [])]

    def _observation(self) -> str:
        head = ["Instruction:", self._goal.text]
        parts = ["WebShop", *head, "Search"] if self._page == "start" else [*head, "Back to Search", *self._body()]
        page = " [SEP] ".join(part.strip() for part in parts)
        actions = ", ".join(f"click[{label}]" for label in self._labels()) or "search[words]"
        return f"{page}\nAdmissible actions: {actions}" if self._admissible else page

    def _body(self) -> list[str]:
        if self._page == "results":
            parts = [f"Page {self._number} (Total results: {len(self._hits)})", *["< Prev"] * (self._number > 1)]
            products = map(self._shop.product, self._listed().values())
            return [*parts, "Next >", *(part for p in products for part in (p.asin, p.title, _price_tag(p)) if part)]
        product = self._product
        if self._page == "item":
            options = [part for name, values in product.options.items() for part in (name, *values)]
            facts = [product.title, f"Price: {_price_tag(product)}", "Rating: N.A."]
            return ["< Prev", *filter(None, options + facts), "Description", "Features", "Reviews", "Buy Now"]
        description = [product.description] if product.description else []
        texts = {"description": description, "features": product.bullets, "reviews": []}[self._page]
        text = " [SEP] ".join(part.strip() for part in texts)
        return ["< Prev", *text[:_LONGEST_TEXT].split(" [SEP] ")] if texts else ["< Prev"]


def _price_tag(product: _catalog.Product) -> str:
    return " to ".join(f"${price}" for price in product.prices)


def _option_names(product: _catalog.Product) -> dict[str, str]:
    """The option that a click on each value sets. If two options share a value, it is the later one."""
    return {value: name for name, values in product.options.items() for value in values if value}


def _score(
    goal: _catalog.Goal, bought: _catalog.Product, chosen: list[str], nouns: Callable[[str], list[str]]
) -> float:
    """The upstream reward: the share of the wishes that are met, times a factor for the kind of product."""
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    met = [
        any(_similarity(has, wanted) > _CLOSE for has in bought.attributes) or any(wanted in text for text in texts)
        for wanted in goal.attributes
    ]
    met += [any(_option_matches(value, wanted) for value in chosen) for wanted in goal.options]
    met.append(goal.price_cap is None or bought.price <= goal.price_cap)
    return sum(met) / len(met) * _type_factor(goal.target, bought, nouns)


def _type_factor(target: _catalog.Product, bought: _catalog.Product, nouns: Callable[[str], list[str]]) -> float:
    wanted = nouns(target.title)
    shared = len(set(wanted) & set(nouns(bought.title))) / len(wanted) if wanted else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    related = bought.query == target.query or len(set(bought.path) & set(target.path)) >= 2
    return 1.0 if related or shared > 0.2 else 0.5


def _option_matches(value: str, wanted: str | tuple[str, str]) -> bool:
    return _similarity(_colour(value), _colour(wanted)) > _CLOSE


def _colour(option: str | tuple[str, str]) -> str:
    """The first colour in an option, or else all of it. A synthetic goal's pair of name and value holds a colour only
    if one of the two is that very word. So "navyblue" becomes "blue" when bought but not when wanted, and the two do
    not match. That is a bug in the official reward, kept so that scores can be compared."""
    return next((colour for colour in _COLOURS.split() if colour in option), str(option))


def _similarity(first: str, second: str) -> int:
    from thefuzz import fuzz

    return fuzz.token_set_ratio(first, second)


def _words(title: str) -> list[str]:
    """In place of a title's nouns. A shop's titles hold little else, and a tagger is not a plain pip install."""
    from bm25s.stopwords import STOPWORDS_EN

    words = re.findall(r"(?<![\w'\u2019])[^\W\d_]+\b", title.lower())  # of letters only, and not the s of "men's"
    return [word for word in words if word not in STOPWORDS_EN]


def _nouns(title: str) -> list[str]:
    return [token.text.lower() for token in _tagger()(title) if token.pos_ in ("NOUN", "PROPN")]


@cache
def _tagger() -> Any:
    return importlib.import_module("en_core_web_sm").load(exclude=["ner", "lemmatizer"])


def _best_options(goal: _catalog.Goal) -> list[str]:
    """The expert's clicks on the target: for each wanted option, the nearest value."""
    names = _option_names(goal.target)
    picks: dict[str, str] = {}
    for wanted in goal.options:
        text = wanted if isinstance(wanted, str) else wanted[1]
        free = [value for value in names if names[value] not in picks]
        if free and text not in picks.values():
            best = max(
                free, key=lambda value: (value == text, _option_matches(value, wanted), _similarity(value, text))
            )
            picks[names[best]] = best
    return list(picks.values())
