"""`python -m tools.course start NAME` makes a student's copy of a method file, and `grade NAME` checks it.

docs/course/README.md lists the assignments, and _cases.py has what each function is tried on.
"""

import argparse
import ast
import importlib
import io
import math
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from textwrap import fill, indent
from types import CodeType, FrameType, ModuleType
from typing import Any

from envs import UsageError
from envs.redaction import print_any_text, printable

_ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class _Assignment:
    module: str
    page: str  # in docs/course
    functions: list[str]  # what the student writes
    derived: str | None = None  # the equation in the file's header that would give an answer away

    @property
    def source(self) -> Path:
        return _ROOT / f"{self.module.replace('.', '/')}.py"


_ASSIGNMENTS = {
    "opd": _Assignment("baselines.opd", "0-opd.md", ["reverse_kl", "forward_kl", "sampled_kl_loss"]),
    "grpo": _Assignment("baselines.grpo", "1-grpo.md", ["group_advantages", "grpo_loss"], "L"),
    "gats": _Assignment("gats", "2-gats.md", ["opd_loss", "teacher_weight"], "L"),
    "pi_selection": _Assignment("pi_selection", "3-pi_selection.md", ["contrast", "mixed_advantage"], "A"),
    "ovcsd": _Assignment("ovcsd", "4-ovcsd.md", ["divergence", "comparative_advantages"], "L_div"),
    "opd_evolver": _Assignment("opd_evolver", "5-opd_evolver.md", ["attribution", "forward_kl"]),
}

# The real `distillation_loss` leaves the KL to common/logits.py. In a student's copy, this replaces it.
_OWN_KL = '''\
def reverse_kl(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """KL(student || teacher), from (tokens, vocabulary) to (tokens,)."""


def forward_kl(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """KL(teacher || student), from (tokens, vocabulary) to (tokens,)."""


def sampled_kl_loss(teacher_logits: Tensor, student_logits: Tensor, tokens: Tensor) -> Tensor:
    """A loss with the expected gradient of `reverse_kl`. It and the sampled ids in `tokens` are both (tokens,)."""


def distillation_loss(cfg: Config, student: Student, teacher: Policy, batch: Batch) -> Tensor:
    """One number for each token that the student sampled: (reply tokens,)."""
    if cfg.kl == "jsd" or cfg.top_k:  # these are not part of the assignment
        return token_kl(teacher.predict(batch), student.predict(batch), cfg.kl, cfg.top_k)
    # All logits at once, at --temperature. A large model's would not fit, so the real file makes them in chunks.
    teacher_logits = teacher.predict(batch)._logprobs(slice(None))
    student_logits = student.predict(batch)._logprobs(slice(None))
    if cfg.kl == "reverse":
        return reverse_kl(teacher_logits, student_logits)
    if cfg.kl == "forward":
        return forward_kl(teacher_logits, student_logits)
    return sampled_kl_loss(teacher_logits, student_logits, batch.targets)'''


def _homework(assignment: _Assignment) -> str:
    """The real file, with only the signature and the docstring left of each function that the student writes."""
    source = assignment.source.read_text(encoding="utf-8")
    see = f"see docs/course/{assignment.page}"
    if assignment.module == "baselines.opd":
        (real,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "distillation_loss")
        source = source.replace(str(ast.get_source_segment(source, real)), _OWN_KL)
    if assignment.derived:
        source = re.sub(rf"^( +{assignment.derived} += ).*", rf"\1yours to derive: {see}", source, count=1, flags=re.M)
    lines = source.split("\n")
    for node in reversed(ast.parse(source).body):  # from the end, so that line numbers stay true
        if isinstance(node, ast.FunctionDef) and node.name in assignment.functions:
            kept = node.body[0].end_lineno if ast.get_docstring(node) else node.body[0].lineno - 1
            lines[kept : node.end_lineno] = [f"    raise NotImplementedError  # yours to write: {see}"]
    return "\n".join(lines)


def _start(assignment: _Assignment, copy: Path) -> None:
    text = _homework(assignment)
    if copy.is_file():
        raise UsageError(f"{copy} exists, and is left as it is. To begin again, move it away or name another file.")
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {copy}: {error.strerror}. Name another file.") from None
    _say(f"Write {', '.join(assignment.functions)} in {copy}. The assignment is docs/course/{assignment.page}.")


def _compiled(path: Path) -> CodeType:
    """From bytes, as Python itself reads a file, so CRLF and a byte order mark make no difference."""
    try:
        return compile(path.read_bytes(), path.resolve(), "exec")
    except OSError as error:
        fix = "To make a copy: python -m tools.course start NAME"
        raise UsageError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    except (SyntaxError, ValueError) as error:
        cause = "".join(traceback.format_exception_only(error))
        raise UsageError(f"{path} is not valid Python in UTF-8. Fix it, and grade it again.\n{cause}") from None


def _imported(code: CodeType) -> ModuleType:
    module = ModuleType("submission")
    sys.modules[module.__name__] = module  # a dataclass looks its module up
    module.__file__ = code.co_filename
    try:
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        cause = "".join(traceback.format_exception(error)[2:])  # without the heading and this function's own line
        raise UsageError(f"{code.co_filename} fails when it is imported. Fix it first.\n{cause}") from None
    return module


def _plain(value: Any) -> Any:
    """Tensors and arrays as lists, and numbers to five places."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(part) for part in value]
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return round(value, 5) if isinstance(value, float) else value


def _agree(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_agree, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_agree(first[key], second[key]) for key in first)
    if isinstance(first, Real) and isinstance(second, Real):
        return math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-4)
    return bool(first == second)


def _fault(case: Any, function: Callable[..., Any], real: Callable[..., Any], copy: str) -> str | None:
    """What is wrong with the student's function in this case, if anything is."""
    try:
        found = _plain(case.run(function))
    except (Exception, SystemExit) as error:
        if isinstance(error, NotImplementedError) and not error.args:  # torch's own give a reason
            raise
        context = fill(f"That was in this check: {case.about}", 110) if case.shows_values else ""
        return f"It raised an error.\n{_own_lines(error, copy)}{type(error).__name__}: {error}\n{context}".rstrip()
    if any(_agree(found, _plain(case.run(right))) for right in (real, case.also_right) if right):
        return None
    for message, wrong in case.mistakes.items():
        if _agree(found, _plain(case.run(wrong))):
            return fill(message, 110)
    values = f"\nIt gives       {found}\nIt should give {_plain(case.run(real))}" if case.shows_values else ""
    return fill(case.about, 110) + values


def _own_lines(error: BaseException, copy: str) -> str:
    """The part of a traceback that is in the student's file."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == copy]
    return "".join(traceback.format_list(frames))


def _watched(function: Any, names: list[str], copy: str, borrowed: list[str]) -> Any:
    """`function`, noting in `borrowed` each of the project's functions of these `names` that it calls."""

    def notice(frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        is_namesake = event == "call" and code.co_name in names and code.co_filename != copy
        if is_namesake and Path(code.co_filename).resolve().is_relative_to(_ROOT):
            borrowed.append(f"{code.co_name}, in {Path(code.co_filename).name}")

    def watched(*arguments: Any) -> Any:
        before = sys.getprofile()
        sys.setprofile(notice)
        try:
            return function(*arguments)
        finally:
            sys.setprofile(before)

    return watched


def _verdict(assignment: _Assignment, name: str, function: Callable[..., Any], copy: str) -> str:
    """`passed`, or what is wrong in the first case that fails."""
    from tools import _cases

    method = importlib.import_module(assignment.module)
    real = _cases.FROM_LOGITS[name] if assignment.module == "baselines.opd" else getattr(method, name)
    takes_logprobs = (assignment.module, name) == ("opd_evolver", "forward_kl")
    cases = _cases.forward_kl_of_logprobs if takes_logprobs else getattr(_cases, name)
    borrowed: list[str] = []
    function = _watched(function, [name, "kl_terms"], copy, borrowed)
    for case in cases(real, method):
        try:
            with redirect_stdout(io.StringIO()) as printed:
                fault = _fault(case, function, real, copy)
        except NotImplementedError:
            return "not written yet"
        if borrowed:
            fault = f"It calls the real {borrowed[0]}. Write it yourself."
        if fault:
            output = f"\nIt printed:\n{printed.getvalue().rstrip()}" if printed.getvalue() else ""
            return "FAILED\n" + indent(fault + output, "    ")
    return "passed"


def _grade(assignment: _Assignment, copy: Path) -> bool:
    """Print a verdict for each function, and return whether all passed."""
    code = _compiled(copy)
    submission = _imported(code)
    passed = 0
    for name in assignment.functions:
        verdict = f"missing from {copy}"
        if hasattr(submission, name):
            verdict = _verdict(assignment, name, getattr(submission, name), code.co_filename)
        _say(f"{name}: {verdict}")
        passed += verdict == "passed"
    return passed == len(assignment.functions)


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.course", description=__doc__)
    parser.add_argument("action", choices=["start", "grade"], type=str.lower)
    parser.add_argument("name", choices=_ASSIGNMENTS, type=str.lower, help="the assignment")
    parser.add_argument("file", nargs="?", type=Path, help="the student's copy (default: homework/NAME.py)")
    given = parser.parse_args()
    assignment = _ASSIGNMENTS[given.name]
    copy = (given.file or Path("homework", f"{given.name}.py")).expanduser()
    try:
        if given.action == "start":
            _start(assignment, copy)
            return 0
        return 0 if _grade(assignment, copy) else 1
    except UsageError as error:
        parser.exit(2, printable(f"error: {str(error).rstrip()}\n"))
    except KeyboardInterrupt as stop:  # the line that was running finds an endless loop
        parser.exit(130, printable(f"Stopped.\n{_own_lines(stop, str(copy.resolve()))}"))


if __name__ == "__main__":
    print_any_text()
    sys.exit(_main())
