import os
import sys

import pytest

# Before torch is imported, and inherited by every process that a test starts: one thread, no reports, loopback only.
os.environ.update(OMP_NUM_THREADS="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.update(
    VLLM_HOST_IP="127.0.0.1", MASTER_ADDR="127.0.0.1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"
)
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
# The exact checks are for the CPU. The tests marked `gpu` give their own processes the devices back.
os.environ["TEST_GPUS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    from support import make_model

    return make_model(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    from support import make_model

    return make_model(tmp_path_factory.mktemp("teacher"), seed=1, vocab_size=272, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def speller(tmp_path_factory):
    from support import make_speller

    return make_speller(tmp_path_factory.mktemp("speller"))


@pytest.fixture
def settings(student, teacher, tmp_path):
    """For a short run of gats.py."""
    from support import SMALL

    return SMALL | {"student": student, "teacher": teacher, "teacher_score": 1.0, "out": str(tmp_path / "run")}


@pytest.fixture
def played(monkeypatch):
    """The episodes of each call to `play`."""
    from common.episodes import flatten
    from common.rollouts import Player

    calls = []
    play = Player.play

    def record(*arguments, **options):
        groups = play(*arguments, **options)
        calls.append(flatten(groups))
        return groups

    monkeypatch.setattr(Player, "play", record)
    return calls


@pytest.fixture(params=[-1e9, 10, 1e9], ids=["a call each", "mixed", "one call"])
def any_attention(request, monkeypatch):
    """How sequences are grouped for attention must not matter."""
    monkeypatch.setattr("common.attention._CALL_COST", request.param)
    monkeypatch.setattr("common.attention._KEY_COST", 0)


def pytest_addoption(parser):
    parser.addoption("--grid", action="store_true", help="run whole grids of cases, and not only their diagonals")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--grid"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("grid")])
        items[:] = [item for item in items if not item.get_closest_marker("grid")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading an environment's file adds its folder, in which a `mine.py` would hide a later test's `mine/`."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(autouse=True)
def without_charts(request, monkeypatch):
    """Drawing takes most of a short run's time."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("common.run.charts.Curves.save", lambda *_, **__: None)
