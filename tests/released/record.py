"""Record what a release offers and stores, for test_released.py. Run it once, on a checkout of that release:

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python tests/released/record.py CHECKOUT tests/released/format-1

It writes api.json, and runs.tar.xz: a very small model and, for each script, a run that was stopped halfway (whose
script.py is the released script) and the weights with which the same run ends if it is not stopped.
"""

import ast
import importlib
import inspect
import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

HERE, TESTS = "@HERE@", "@TESTS@"  # in the archive's text files, these stand for folders that differ between machines
SHARED = {"student": f"{HERE}/student", "env": f"{TESTS}/parity.py", "max_turns": 3, "max_new_tokens": 3}
SHARED |= {"max_context": 4096, "eval_tasks": 2, "eval_samples": 1, "engine": "transformers", "precision": "fp32"}
TRAINS = SHARED | {"updates": 2, "save_every": 1, "tasks_per_update": 3, "group_size": 4, "lr": 1e-2}
MEMORY = {"embedder": "words", "wave": 4, "eval_temperature": 1.0}
SCRIPTS = {
    "gats": TRAINS | {"teacher": f"{HERE}/teacher", "teacher_score": 1.0, "minibatch_turns": 10},
    "ovcsd": TRAINS | {"group_size": 2, "tasks_per_update": 8, "skill_check_tasks": 2},
    "pi_selection": TRAINS
    | {"env": "chores", "max_turns": 8, "pi": "action_obs,summary", "train_tasks": 3, "answer_tokens": 4}
    | {"score_rollouts": 2, "utility_rollouts": 1, "select": "contrast", "group_size": 2},
    "opd_evolver": TRAINS | MEMORY | {"group_size": 1, "lora_rank": 2, "stream_tasks": 24, "maintain_every": 12},
    "baselines.grpo": TRAINS,
    "baselines.sft": TRAINS | {"score_tasks": 2},
    "baselines.sdar": TRAINS | {"skill_check_tasks": 2},
    "baselines.skill0": TRAINS | {"skill_check_tasks": 2},
    "baselines.reasoning_bank": SHARED | MEMORY | {"wave": 1},
    "baselines.mem_evolve": SHARED | {"wave": 1, "eval_temperature": 1.0},
}


def settings_of(script, here, tests):
    return json.loads(json.dumps(SCRIPTS[script]).replace(HERE, str(here)).replace(TESTS, str(tests)))


def replace_in_files(folder, replacements):
    for file in folder.rglob("*"):
        if file.suffix in (".yaml", ".json", ".jsonl"):
            text = file.read_text()
            for old, new in replacements.items():
                text = text.replace(str(old), str(new))
            file.write_text(text)


def parameters(function):
    """As in a signature: `name`, `name=DEFAULT`, `*name`, or `*` before those that need their keyword."""
    listed = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in listed:
            listed.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = repr(parameter.default) if isinstance(parameter.default, str | float | int | None) else "..."
        listed.append(stars + parameter.name + ("" if parameter.default is parameter.empty else f"={default}"))
    return listed


def members(kind):
    """A class's methods, fields and the attributes that it sets on `self`."""
    names = set(vars(kind)) | set(vars(kind).get("__annotations__", {}))
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return {name for name in names if not name.startswith("_")}


def flags_in(source):
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    adding = [call for call in calls if getattr(call.func, "attr", "") == "add_argument"]
    return sorted(word.value for call in adding for word in call.args if isinstance(word, ast.Constant))


def describe(name):
    """Each public name that a module defines, with its parameters if it can be called."""
    module = importlib.import_module(name)
    source, defined = inspect.getsource(module), []
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                defined += [part.id for part in ast.walk(target) if isinstance(part, ast.Name)]
    api = {}
    for public in (public for public in defined if not public.startswith("_")):
        value, api[public] = getattr(module, public), None
        if getattr(value, "__module__", None) == name and callable(value):
            with suppress(ValueError):  # an exception has no signature
                api[public] = parameters(value)
            for member in sorted(members(value)) if inspect.isclass(value) else []:
                method = getattr(value, member, None)
                api[f"{public}.{member}"] = parameters(method) if inspect.isfunction(method) else None
    return {"names": api, "flags": flags_in(source), "runs": "__main__" in source}


def record_api(checkout, out):
    files = [file.relative_to(checkout).with_suffix("") for file in sorted(checkout.rglob("*.py"))]
    names = [".".join(file.parts).removesuffix(".__init__") for file in files if file.parts[0] not in ("tests", "docs")]
    public = [name for name in names if not any(part.startswith("_") for part in name.split("."))]
    lines = [f"{json.dumps(name)}: {json.dumps(describe(name))}" for name in public if name != "bench.trl_side"]
    (out / "api.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")  # bench.trl_side runs only beside TRL


def record_runs(checkout, out):
    from roles import meaningful_replies
    from support import make_model

    from common.run import Run

    def stop_in_update_2(run, *arguments, log=Run.log, **named):
        if run.saved_update():
            raise InterruptedError
        log(run, *arguments, **named)

    os.chdir(here := Path(tempfile.mkdtemp()).resolve())
    sizes = {"hidden_size": 8, "head_dim": 4, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 260}
    for seed, name in enumerate(["student", "teacher"]):
        make_model(here / name, seed=seed, tie_word_embeddings=True, **sizes)
    for script in SCRIPTS:
        module, settings = importlib.import_module(script), settings_of(script, here, checkout / "tests")
        with meaningful_replies():
            module.train(module.Config(**settings, out="whole"))
            stops = {"log": stop_in_update_2, "finish": lambda *_, **__: (_ for _ in ()).throw(InterruptedError)}
            with patch.multiple(Run, **stops), suppress(InterruptedError):
                module.train(module.Config(**settings, out=script))
        shutil.copy("whole/evaluations.jsonl", f"{script}.jsonl")
        if module.Config(**settings).updates:
            shutil.copy("whole/model/model.safetensors", f"{script}.safetensors")
        shutil.rmtree("whole")
        for drawn in ("report.html", "curve.png"):  # made anew from the logs
            Path(script, drawn).unlink(missing_ok=True)
    replace_in_files(here, {here: HERE, checkout / "tests": TESTS})
    with tarfile.open(out / "runs.tar.xz", "w:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    checkout, out = (Path(argument).resolve() for argument in sys.argv[1:])
    out.mkdir(exist_ok=True)
    record_api(checkout, out)
    record_runs(checkout, out)
