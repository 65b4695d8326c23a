"""A tokenizer for ALFWorld's text. A turn takes about 8 tokens, which is what makes the arena fast.

Each stock phrase is one token, and so is a name with its number. Words that only repeat the command are dropped:
"You arrive at shelf 2. On the shelf 2, you see a mug 1, and a pen 3." is read as "you see| mug 1| pen 3".
Any other text is spelled in bytes.
"""

import re
from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from envs.alfworld_rules import World
from lab.arena.dealing import kind_of

_MARKERS = ["<|end|>", "<|system|>", "<|assistant|>"]
_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}<|system|>{% endif %}{{ m.content }}"
    "{% if m.role == 'user' %}<|assistant|>{% else %}<|end|>{% endif %}{% endfor %}"
)
_NAME = r"[a-z]+ \d+"
_DROPPED = [
    rf"You (?:arrive at|open the) {_NAME}\. ",
    rf"(?:On the {_NAME}|The {_NAME} is open\. In it), (?=you see)",
    rf"The {_NAME} (?=is closed)",
    rf"(?<=You close) the {_NAME}\.",
    rf"(?<=\d) (?:from|to|using) the {_NAME}\.",
    rf"(?:(?<=you see)|(?<=\d),(?: and)?) a(?= {_NAME})",
    r"(?<= \d|\d\d)\.",
]
_PHRASES = """
You are in the middle of a room. Looking quickly around you, you see|you see|you see nothing.|is closed.|You close
You pick up the|You move the|You clean the|You heat the|You cool the|You turn on the|Nothing happens.
go to|open|close|take| from|move| to|clean|heat|cool| with|use|examine|look|inventory
 put a| put some| put two| find two| put a clean| put a hot| put a cool| clean some| heat some| cool some
 look at| examine the| in| on| and put it in| and put them in| under the| with the
"""


def make_tokenizer(worlds: list[World], phrases: list[str], drop: Sequence[str] = ()) -> PreTrainedTokenizerFast:
    """For the names in these worlds, and some larger numbers. Each of `phrases` also gets a token, and `drop` none."""
    highest = {kind: 3 for world in worlds for pair in world.can_contain for kind in pair}
    for world in worlds:
        for name in world.types:
            highest[kind_of(name)] = max(highest.get(kind_of(name), 3), int(name.split()[1]) + 1)
    names = [f" {kind} {number}" for kind in sorted(highest) for number in range(1, highest[kind] + 1)]
    names += [f" {kind}" for kind in sorted(highest)]
    phrases = [*re.split(r"[|\n]", _PHRASES.strip()), *phrases]

    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = [*_MARKERS, *sorted(as_bytes.alphabet())]
    tokens += [as_bytes.pre_tokenize_str(text)[0][0] for text in phrases + names]
    core = Tokenizer(BPE({token: number for number, token in enumerate(tokens)}, merges=[], ignore_merges=True))
    patterns = [*_DROPPED, *drop]
    core.normalizer = normalizers.Sequence([normalizers.Replace(Regex(pattern), "") for pattern in patterns])
    whole_words = [re.escape(text) + (r"\b" if text[-1].isalpha() else "") for text in sorted(phrases, key=len)[::-1]]
    numbered = [f"{kind}(?: (?:{'|'.join(map(str, range(top, 0, -1)))}))?" for kind, top in sorted(highest.items())]
    pieces = Regex("|".join([rf" (?:{'|'.join(numbered)})\b", *whole_words]))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(pieces, "isolated"), as_bytes])
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_MARKERS)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_MARKERS[0], chat_template=_TEMPLATE)
