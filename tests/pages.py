"""The code blocks of a page of the docs, and its commands as forks of a process that has imported torch."""

import re

from forks import Job


def blocks(page):
    """(language, text) of each, in order, with continued lines joined."""
    found = re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, text.replace("\\\n", "")) for language, text in found]


def python_m(module, *arguments, cwd, status=0):
    """What `python -m module arguments` prints."""
    before = f"import os, sys; os.chdir({str(cwd)!r}); sys.path.insert(0, os.getcwd()); "
    return Job(module, {}, before=before + f"sys.argv[1:] = {[*map(str, arguments)]!r}").wait(status)
