"""An installed copy runs outside the checkout. Dependencies come from this environment, so nothing is downloaded."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, flags, launch


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(settings, tmp_path, source):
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
    assert installed == {
        p.relative_to(ROOT) for glob in ("*.py", "common/*.py", "envs/*.py", "baselines/*.py") for p in ROOT.glob(glob)
    }
    launch(["-m", "gats", *flags(**settings | {"env": "chores", "updates": 1, "max_turns": 1})], **where)
    assert Path(settings["out"], "model", "model.safetensors").is_file()
