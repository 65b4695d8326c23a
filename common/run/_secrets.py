"""Finds keys and passwords in settings, which are stored, reported and sent to trackers."""

import os
import re
from typing import Any

_STRUCK = "[secret]"
# On a name in lower case, with _ between its words. `sort_key` and `stop_token` are no secrets.
_SECRET_NAME = re.compile(
    r"(.*_)?(api_?key|password|passwd|secret|authorization|cookie)|token|bearer"
    r"|(.*_)?(access|api|auth|bearer|github|hf|hub|private|refresh|secret|session|subscription)_?(key|token)"
)
_LIKE_A_KEY = re.compile(r"(?=.*\d)[\w.+/=~-]{20,}")
_IN_TEXT = re.compile(r"""(?i)(https?://|://[^/\s"]*:)[^/\s"]*@|\bauthorization["']?\s*:\s*\S|^bearer \S+$""")
_IN_QUERY = re.compile(r"[?&]([\w-]+)=([^&#\s]+)")


def struck(value: Any, name: str = "") -> Any:
    """A copy of a setting, in which each text that holds a secret is replaced."""
    if isinstance(value, dict):
        return {key: struck(part, str(key)) for key, part in value.items()}
    if isinstance(value, list):
        if len(value) == 2 and isinstance(value[0], str):  # it may be a header's name and value
            return [struck(value[0], name), struck(struck(value[1], name), value[0])]
        return [struck(part, name) for part in value]
    if not (isinstance(value, str) and value):
        return value
    known = [key for variable, key in os.environ.items() if re.search("(API_KEY|_TOKEN)$", variable) and len(key) >= 16]
    in_query = any(field.lower() == "key" or _is_secret(field, text) for field, text in _IN_QUERY.findall(value))
    is_secret = _is_secret(name, value) or in_query or _IN_TEXT.search(value) or any(key in value for key in known)
    return _STRUCK if is_secret else value


def _is_secret(name: str, text: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- .]", "_", name).lower()
    return bool(_SECRET_NAME.fullmatch(words) or (words.endswith(("_key", "_token")) and _LIKE_A_KEY.fullmatch(text)))
