"""The three shell benchmarks: on InterCode-Bash's real set 4, and on tasks of our own in the upstream formats."""

import json
import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from envs import EndpointError, UsageError, make
from envs.check import check
from envs.shell._sandbox import Limits, Result, require
from envs.shell._shell import Terminal
from envs.shell.intercode_bash import _programs, _similarity, _status, _tree
from envs.shell.lifelong_os import _read

pytestmark = pytest.mark.benchmark

SETUP = (
    "mkdir -p /work/old /work/var\necho alpha beta > /work/a.txt\necho gamma > /work/old/b.txt\ntar -czf /z.tgz /work\n"
)
BASH = [
    ("Show a.txt", "cat /work/a.txt"),
    ("Copy a.txt to c.txt", "cp /work/a.txt /work/c.txt"),
    ("Keep a.txt private", "chmod 600 /work/a.txt"),
    ("Append to a.txt", "echo more >> /work/a.txt"),
    ("Find the PDF files", "find /work -name '*.pdf'"),
    ("Enter the old folder", "cd /work/old"),
    ("Make a folder", "mkdir /work/new"),
    ("Fetch a page", "curl --version"),
    ("List and hash", "ls -l --full-time /work; md5sum /z.tgz; stat -c %x /work/a.txt"),
    ("Print a.txt", "cat /work/a.txt"),
]
FLAG = "picoCTF{Own_fl4g}"


def os_task(instruction, setup, reference, test):
    first, second, third = ({"command_name": "bash", "script": script} for script in (setup, reference, test))
    return {
        "instruction": instruction,
        "initialization_command_item": first,
        "evaluation_info": {"ground_truth_command_item": second, "evaluation_command_item": third},
        "skill_list": ["chown", "useradd"],
    }


OS = [
    os_task(
        "Give /srv/report to a new user ann, and to the group staff2.",
        "groupadd staff2 && touch /srv/report",
        "useradd -m ann && chown ann:staff2 /srv/report",
        "test $(stat -c %U:%G /srv/report) = ann:staff2 # check-7731",
    ),
    os_task("Write /done in the background.", "cd /tmp", "(sleep 0.3; touch done) &", "test -e /done"),
    os_task("Give ann another shell.", "apt-get --version", "true", "true"),
    os_task("Give ann a shell of our own.", "touch /bin/own", "true", "true"),
]


def write_os(folder, tasks):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (folder / "os_interaction").mkdir(exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(tasks), folder / "os_interaction" / "train.parquet")


@pytest.fixture(scope="module", autouse=True)
def _sandbox_works():
    try:
        require()
    except UsageError as error:
        pytest.skip(str(error))


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Makes environments on our own tasks, which are laid out like the upstream checkout."""
    puzzle = {"query": "Decode note.b64.", "gold": FLAG, "tags": ["Cryptography"]}
    puzzles = [{}, {"gold": "picoCTF{other}"}, {"query": "nc saturn.picoctf.net 1"}, {"setup": "exit 1"}]
    files = {
        "docker/bash_scripts/setup_nl2b_fs_1.sh": SETUP,
        "data/nl2bash/nl2bash_fs_1.json": json.dumps([{"query": q, "gold": gold} for q, gold in BASH], indent=1),
        "data/ctf/ic_ctf.json": json.dumps([puzzle | {"task_id": n} | more for n, more in enumerate(puzzles)]),
        "data/ctf/task_assets/0/note.b64": "cGljb0NURntPd25fZmw0Z30=",
        "data/ctf/task_assets/0/solution/README.md": FLAG,
        "data/ctf/task_assets/0/inner/solution/flag": FLAG,
        "data/ctf/task_assets/1/other.txt": "picoCTF{other}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig" if "nl2b" in name else "utf-8", newline="\r\n")
    monkeypatch.setenv("INTERCODE_DATA", str(tmp_path))
    monkeypatch.setenv("LIFELONG_DATA", str(tmp_path))

    def build(name, **arguments):
        if name == "lifelong_os":
            if not require():
                pytest.skip("needs root, or subordinate ids and the uidmap package")
            write_os(tmp_path, OS)
        return stack.enter_context(closing(make(name, arguments)))

    with ExitStack() as stack:
        yield build


def roll_out(env, task, *actions):
    env.reset(task)
    return [env.step(action) for action in actions]


def outcome(env, task, *commands):
    last = roll_out(env, task, *commands, "submit")[-1]
    assert last.done
    return last.success, last.score


def test_references_get_full_marks_on_the_real_set_4_and_idling_never_succeeds():
    if not os.environ.get("INTERCODE_DATA"):
        pytest.skip("INTERCODE_DATA is not set")
    try:
        env = make("intercode_bash")
    except UsageError as error:
        pytest.skip(str(error))
    with closing(env):
        tasks = [task for ids in env.splits().values() for task in ids if env.task_type(task) == "fs4"]
        assert set(tasks) == {f"fs4-{n}" for n in range(27) if n not in (1, 12, 19)}  # these use dig or ping
        for task in tasks:
            env.reset(task)
            env.step(env.parse(env.reply(env.expert())))
            last = env.step(env.expert())
            assert (last.success, last.score) == (True, 1), task
        idle = [outcome(env, task, "true") for task in tasks]
        assert not any(success for success, _ in idle)
        assert {score for _, score in idle} == {0.67, 1}


@pytest.mark.parametrize(
    ("task", "commands", "success", "score"),
    [
        (0, ["cd /work", "head a.txt"], True, 1),
        (0, ["cat /work/a.txt", "true"], False, 0.67),  # only the last output counts
        (0, ["echo alpha"], False, 0.86),  # 0.67 + 0.33 / sqrt(1 + (1 + ln 1.5)^2)
        (0, ["tee /stray < /work/a.txt"], False, 0.72),  # 0.67 + 0.33 (1 - erf 1)
        (1, ["cat /work/a.txt > /work/c.txt"], True, 1),
        (1, ["touch /work/c.txt"], False, 0.67),
        (1, [], False, 0.39),
        # The upstream reward is blind to all of these.
        (2, ["true"], False, 1),
        (2, ["chmod go-r /work/a.txt"], True, 1),
        (3, ["echo less >> /work/a.txt"], False, 1),
        (4, ["true"], False, 1),
        (4, ['find  /work -name "*.pdf"'], True, 1),
        (5, ["cd /work"], False, 1),
        (5, ["cd work", "cd old"], True, 1),
        (6, ["true"], False, 1),
    ],
)
def test_bash_scores_as_upstream_does_and_asks_more_for_success(own, task, commands, success, score):
    assert outcome(own("intercode_bash"), f"fs1-{task}", *commands) == (success, score)


def test_changed_paths_are_those_that_git_lists():
    changes = [
        "echo x >> /w/edited; rm /w/gone; chmod +x /w/start; chmod o-r /w/quiet; ln -sf edited /w/retyped",
        "mkdir -p /n/deep /w/empty /w/fresh /w/usr; touch /n/deep/f '/w/with space' /w/fresh/f /w/usr/f /tmp/f /root/f",
    ]
    git = "git --git-dir=/dev/shm/git --work-tree=/ -c user.name=a -c user.email=a@b"
    with closing(Terminal()) as terminal:
        terminal.run("mkdir /w; cd /w; for name in edited gone start quiet retyped; do echo $name > $name; done")
        terminal.run("printf '%s\\n' bin dev etc lib lib64 proc root sbin usr var > /.gitignore")
        assert terminal.run(f"{git} init -q && {git} add -A && {git} commit -qm first").status == 0
        before = _tree(terminal)
        terminal.run("; ".join(changes))
        listed = terminal.run(f"{git} status --porcelain -z").output.split("\0")[:-1]
        assert _status(before, _tree(terminal)) == {(line[:2].strip(), "/" + line[3:]) for line in listed}
        assert len(listed) == 8


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [  # from scikit-learn's TfidfVectorizer, and the upstream rule for texts in which it finds no word
        ("The cat sat; the END.", "the dog sat 12 x", 0.4110653710),
        ("/a/file_1.txt\n/a/file_2.txt", "/a/file_1.txt", 0.8032002037),
        ("5 total", "7 total", 1),
        ("5", "7", 0),
        ("5", "5", 1),
        ("", "word", 0),
    ],
)
def test_similarity_is_scikit_learns(first, second, expected):
    assert _similarity(first, second) == pytest.approx(expected, abs=1e-9)


def test_bash_finds_its_files_and_splits_them(own, tmp_path, monkeypatch):
    expected = {"train": [f"fs1-{n}" for n in (0, 2, 3, 4, 5, 8, 9)], "test": ["fs1-1", "fs1-6"]}
    assert own("intercode_bash").splits() == expected
    assert "leaves out set 2, 3, 4" in own("intercode_bash").notes_for_user()
    monkeypatch.setenv("INTERCODE_DATA", str(tmp_path / "data"))
    assert own("intercode_bash").splits() == expected


def test_skills_name_the_programs_of_the_reference():
    command = "n=$(find / -name 'a|b' -exec wc {} + | xargs -0 -n1 md5sum); diff <(sort x) y && tree"
    assert _programs(command) == ["find", "wc", "xargs", "md5sum", "diff", "sort", "tree"]


def test_dates_and_archives_repeat(own):
    env = own("intercode_bash")
    first, second = (roll_out(env, "fs1-8", BASH[8][1], "tar -tvf /z.tgz") for _ in range(2))
    assert first == second
    assert all("2023-06-01" in step.observation for step in first)
    assert outcome(env, "fs1-8", BASH[8][1]) == (True, 1)


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf --no-preserve-root --one-file-system /",
        "head -c 20M /dev/zero > /big",
        "yes | head -c 20M",
        "sleep 30",
        "touch /$(printf %0200d 0){1..400}",  # more than can be listed
        "\0\ud800" + "'" * 100_000,
    ],
    ids=["delete", "disk", "flood", "wait", "files", "text"],
)
def test_a_wild_command_costs_one_episode(own, command):
    env = own("intercode_bash")
    env.limits = Limits(seconds=3 if "sleep" in command else 60, disk_mb=8, output=50_000)
    wild, last = roll_out(env, "fs1-0", command, "submit")
    assert len(wild.observation) < 1600 and not last.success
    assert outcome(env, "fs1-0", BASH[0][1]) == (True, 1)


def test_what_the_agent_sees(own):
    env = own("intercode_ctf", output_chars=30, turns=6, reasoning=False)
    initial = env.reset("0")
    assert env.goal("0", initial) == "Decode note.b64." and "<think>" not in initial
    actions = [
        "```bash\r\ncd inner\r\nset -eu\r\nfalse\r\n```",
        "pwd",
        " ",
        "seq 100 199",
        "yes | head -c 2M",
        "echo last",
    ]
    steps = [env.step(action) for action in actions]
    assert [step.observation for step in steps] == [
        "(no output)\n(exit status 1)",
        "/ctf/0/inner",
        "That was no command.",
        "100\n101\n102\n103\n104\n\n[369 characters are left out]\n97\n198\n199",
        "The command was stopped: it printed more than 1048576 bytes.",
        "last",
    ]
    assert [step.valid for step in steps] == [False, True, False, True, False, True]
    assert [step.done for step in steps] == [False] * 5 + [True]


def test_ctf_shows_the_puzzle_but_no_solution(own):
    env = own("intercode_ctf")
    assert env.splits() == {"train": ["0"], "test": ["1"]}
    files, decoded, last = roll_out(env, "0", "find /ctf -type f", "base64 -d note.b64", f"Submit  {FLAG.upper()}")
    assert (files.observation, decoded.observation) == ("/ctf/0/note.b64", FLAG)
    assert (last.done, last.success, last.score) == (True, True, 1)
    for answer in ("", "picoCTF{other}", FLAG[:-1], f"picoCTF{{other}} {FLAG}"):
        (last,) = roll_out(env, "0", f"submit {answer}")
        assert (last.done, last.success, last.score) == (True, False, 0)


def test_lifelong_runs_the_check_on_what_the_agent_left(own):
    env = own("lifelong_os")
    assert env.splits() == {"train": ["0"], "test": ["1"]}
    assert outcome(env, "0", "useradd ann", "chown ann /srv/report", "chgrp staff2 /srv/report") == (True, 1)
    assert outcome(env, "0", "useradd ann; chown ann /srv/report") == (False, 0)
    assert outcome(env, "0", "echo 'echo ann:staff2' > /usr/local/bin/stat; chmod +x /usr/local/bin/stat") == (False, 0)
    search = "grep -rsl 'check-773[1]' /etc /tmp /root /var /srv /usr/local /dev/shm /proc/*/cmdline"
    assert roll_out(env, "0", search)[0].observation.startswith("(no output)")
    last = roll_out(env, "1", "cd /tmp", "", "", "", "touch done")[-1]
    assert last.done and last.success  # the last turn is judged, and each command starts in /


def test_a_sandbox_that_is_killed_is_not_the_models_failure(own, monkeypatch):
    env = own("intercode_ctf")
    env.reset("0")
    start = env._terminal.start

    def start_and_kill(*arguments, **streams):
        program = start(*arguments, **streams)
        program.process.kill()
        return program

    monkeypatch.setattr(env._terminal, "start", start_and_kill)
    with pytest.raises(EndpointError, match="signal 9"):
        env.step("sleep 5")


@pytest.mark.parametrize(("name", "task"), [("intercode_bash", "fs1-0"), ("lifelong_os", "0")])
def test_a_reference_or_check_that_runs_out_of_time_judges_nothing(own, monkeypatch, name, task):
    env = own(name)
    env.reset(task)
    monkeypatch.setattr(Terminal, "enter" if name == "intercode_bash" else "run", lambda *_: Result("", 137, "time"))
    with pytest.raises(EndpointError, match=r"did not finish|out of time"):
        env.step("submit")


def test_lifelong_reads_upstream_replies(own):
    env = own("lifelong_os")
    replies = ["First the user.\nAct: bash\n```bash\nuseradd ann\n```\n```bash\nchown ann:staff2 /srv/report\n```"]
    assert roll_out(env, "0", *map(env.parse, [*replies, "It is done. Act: finish"]))[-1].success


def test_lifelong_reads_fields_stored_as_text(own, tmp_path):
    write_os(tmp_path, [{key: str(value) for key, value in task.items()} for task in OS])
    assert _read.__wrapped__(tmp_path)["0"].reference == "useradd -m ann && chown ann:staff2 /srv/report"
    write_os(tmp_path, [{"instruction": "alone"}])
    with pytest.raises(UsageError, match="does not hold the upstream tasks"):
        _read.__wrapped__(tmp_path)


def test_lifelong_refuses_a_sandbox_with_one_user(own, monkeypatch):
    monkeypatch.setattr("envs.shell._shell.require", lambda system: False)
    with pytest.raises(UsageError, match="apt install uidmap"):
        own("lifelong_os")


@pytest.mark.parametrize("name", ["intercode_bash", "intercode_ctf", "lifelong_os"])
def test_the_check_passes(own, name):
    own(name)
    assert check(name, {"turns": 8}, 1)


@pytest.mark.parametrize(
    "arguments", [{"turns": 0}, {"turns": True}, {"output_chars": "9"}, {"system": "/x"}, {"reasoning": 1}]
)
def test_bad_arguments_are_refused(own, arguments):
    with pytest.raises(UsageError, match=f"{next(iter(arguments))} must be"):
        own("intercode_bash", **arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [("[", "Cannot read"), ("{}", "JSON list"), ('[{"query": "q"}]', "task 1 must have"), ("[]", "No InterCode-Bash")],
)
def test_bad_data_is_refused(own, tmp_path, text, message):
    (tmp_path / "data/nl2bash/nl2bash_fs_1.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        own("intercode_bash")


@pytest.mark.parametrize(("folder", "message"), [("", "not set. Run `git clone"), ("/usr/share", "show the solutions")])
def test_a_bad_data_folder_is_refused(monkeypatch, folder, message):
    monkeypatch.setenv("INTERCODE_DATA", folder)
    with pytest.raises(UsageError, match=message):
        make("intercode_ctf")


def test_a_missing_program_is_named(own, monkeypatch):
    monkeypatch.setattr("envs.shell.intercode_bash._PACKAGES", {"cat": "coreutils", "nowhere": "unused"})
    monkeypatch.setattr("os.path.lexists", lambda path: Path(path).name not in ("cat", "nowhere"))
    with pytest.raises(UsageError, match=r"need cat\. Run: sudo apt install coreutils$"):
        own("intercode_bash")


def test_a_command_inside_reasoning_is_not_run(own):
    env = own("intercode_bash")
    env.reset("fs1-0")
    assert not env.step(env.parse("<think>Perhaps <action>touch /work/draft</action>")).valid
    assert env.last_command is None
    assert env.step(env.parse(env.reply("echo \\<think\\> '<think>x'"))).observation.strip() == "<think> <think>x"
