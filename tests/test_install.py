"""An installed copy runs outside the checkout. Dependencies come from this environment, so nothing is downloaded."""

import shutil
import subprocess

import pytest
from support import ROOT, flags, launch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(tmp_path, source):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        launch(["-m", "pip", "wheel", *offline, "-w", tmp_path, checkout], cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd=checkout, check=True, capture_output=True)
        package = f"git+{checkout.as_uri()}"
    launch(["-m", "pip", "install", *offline, "--target", site, package], cwd=tmp_path)
    shutil.rmtree(checkout)

    where = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    installed = {path.relative_to(site) for path in site.rglob("*.py")}
    packages = ("*.py", "common/**/*.py", "envs/**/*.py", "baselines/*.py", "lab/**/*.py", "tools/*.py")
    assert installed == {path.relative_to(ROOT) for glob in packages for path in ROOT.glob(glob)}
    short = {"updates": 1, "eval_tasks": 1, "teacher_score": 0.5, "out": "run"}
    launch(["-m", "gats", *flags(**short)], **where)  # with both shipped models
    assert (tmp_path / "run" / "model" / "model.safetensors").is_file()
    assert "| GATS |" in launch(["-m", "lab.reproduce", "gats", "--redraw"], **where)
    assert "| ATOD |" in launch(["-m", "lab.reproduce", "arena", "--redraw"], **where)
