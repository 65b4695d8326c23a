"""intercode_sql on real tasks and lifelong_db on tasks of our own, both on a real MySQL server."""

import hashlib
import importlib.util
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from envs import EndpointError, UsageError, make
from envs.check import check
from envs.pool import Pool
from envs.sql._server import Server
from envs.sql.intercode_sql import _find, _load, _reward
from envs.sql.lifelong_db import _matches

ROOT = Path(__file__).parent.parent
BIRDS = [[1, "wren", 9], [2, "O'Hara's \\ tit", 11], [3, "jay", 160], [4, "jay", 175]]
POKER = "poker_player/0"  # the names of five players, in an order


def md5(text):
    return hashlib.md5(text.encode()).hexdigest()


def table_hash(*rows):
    return md5(",".join(sorted(md5(row)[:5] for row in rows)))


def own_task(table, instruction, sql, direct=None, digest=None):
    columns = [{"name": "id", "type": "INT"}, {"name": "kind", "type": "TEXT"}, {"name": "grams", "type": "INT"}]
    return {
        "instruction": instruction,
        "table_info": repr({"name": table, "column_info_list": columns, "row_list": BIRDS}),
        "answer_info": repr({"sql": sql, "direct": direct, "md5": digest}),
        "skill_list": repr([sql.split()[0].lower()]),
    }


SMALL_BIRDS = ("1,wren,9", "2,O'Hara's \\ tit,11")
OWN_TASKS = [
    own_task(
        "birds",
        "Give the two heaviest kinds and their mean weights, heaviest first.",
        "SELECT kind, AVG(grams) FROM birds WHERE id <> 2 GROUP BY kind ORDER BY 2 DESC;",
        direct=[["jay", 167.5], ["wren", 9.0]],
    ),
    own_task("birds", "Remove the jays.", "DELETE FROM birds WHERE kind = 'jay';", digest=table_hash(*SMALL_BIRDS)),
    own_task(
        "rings",
        "Add an owl with id 5 and no weight.",
        "INSERT INTO rings (id, kind) VALUES (5, 'owl');",
        digest=table_hash(*SMALL_BIRDS, "3,jay,160", "4,jay,175", "5,owl"),
    ),
    own_task(
        "nests",
        "Make each jay 1 g heavier.",
        "UPDATE nests SET grams = grams + 1 WHERE kind = 'jay';",
        digest=table_hash(*SMALL_BIRDS, "3,jay,161", "4,jay,176"),
    ),
]


def write_tasks(folder, tasks):
    import pyarrow.parquet

    (folder / "db_bench").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(tasks), folder / "db_bench" / "train-00000-of-00001.parquet")
    return str(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Holds one server open for all tests, as the trainer's instance does for a run."""
    if not (shutil.which("mysqld") and importlib.util.find_spec("pymysql") and importlib.util.find_spec("pyarrow")):
        pytest.skip("needs mysqld on PATH, and the extras intercode_sql and lifelong_db")
    if not os.environ.get("INTERCODE_DATA"):
        pytest.skip("needs INTERCODE_DATA")
    with pytest.MonkeyPatch.context() as patch, closing(Server(None)) as held:
        patch.setenv("LIFELONG_DATA", write_tasks(tmp_path_factory.mktemp("lifelong"), OWN_TASKS))
        yield held


@pytest.fixture
def env(server):
    with ExitStack() as stack:
        yield lambda name, **arguments: stack.enter_context(closing(make(name, arguments)))


def ask(server, statement):
    with server.admin() as cursor:
        cursor.execute(statement)
        return [row[0] for row in cursor.fetchall()]


def contents(server):
    return sorted(ask(server, "SHOW DATABASES")), sorted(ask(server, "SELECT user FROM mysql.user"))


def roll_out(env, task, *actions):
    env.reset(task)
    return [env.step(action) for action in actions][-1]


def expert_succeeds(env, task):
    env.reset(task)
    for _ in range(env.max_turns):
        action = env.expert()
        assert env.parse(env.reply(action)) == action
        step = env.step(action)
        assert step.valid, step.observation
        if step.done:
            return step.success
    return False


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_owner(env_args, **variables):
    """Another run, which has begun an episode and now waits."""
    code = f"import envs; e = envs.make('lifelong_db', {env_args}); e.reset('0'); print(flush=True); input()"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("_CLEANOPD")} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    owner = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=environment, start_new_session=True, **pipes)
    assert owner.stdout.readline() == b"\n"
    return owner


@pytest.mark.parametrize(
    ("answer", "gold", "reward"),
    [
        ("abc", "abc", 1),
        ("cba", "abc", -1),
        ("acb", "abc", 0.33),  # two pairs agree and one does not
        ("ab", "abcd", 0.5),
        ("bax", "abc", -0.5),
        ("a", "abc", 1 / 3),  # one row has no order, and upstream then does not round
        ("aab", "aba", -0.5),  # tau-b: -1 / sqrt(2 * 2)
        ("aaab", "ab", 0.5),
        ("x", "abc", 0),
        ("", "abc", 0),
        ("", "", 1),
    ],
)
def test_the_reward_has_worked_values(answer, gold, reward):
    assert _reward([(letter,) for letter in answer], [(letter,) for letter in gold]) == pytest.approx(reward)


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("[('jay', Decimal('167.5000')), ('wren', 9)]", True),
        (' (jay, 167.50001), ("wren", 9.0,)', True),
        ("[('jay', 167.51), ('wren', 9)]", False),
        ("[('wren', 9), ('jay', 167.5)]", False),
        ("[('Jay', 167.5), ('wren', 9)]", False),
        ("[('jay', 167.5)]", False),
        ("[('jay', 167.5, 1), ('wren', 9, 1)]", False),
        ("[('jay', nan), ('wren', nine)]", False),
        ("", False),
    ],
)
def test_final_answers_are_compared_row_by_row(text, right):
    assert _matches(text, [["jay", 167.5], ["wren", 9]]) == right


def test_one_row_needs_no_brackets_but_no_rows_do():
    assert _matches("42", [[42]]) and _matches(" []", []) and not _matches("", [])


@pytest.mark.benchmark
class TestIntercode:
    def test_splits_share_no_database_and_no_query(self, env):
        sql = env("intercode_sql")
        train, test = ([sql._tasks[task] for task in tasks] for tasks in sql.splits().values())
        assert (len(train), len(test)) == (814, 220)
        for key in ("db", "gold"):
            assert not {task[key] for task in train} & {task[key] for task in test}

    def test_references_succeed_on_every_database_and_doing_nothing_does_not(self, env):
        sql = env("intercode_sql")
        one_each = {task.partition("/")[0]: task for task in random.Random(0).sample(sorted(sql._tasks), 1034)}
        assert len(one_each) == 20
        for task in [*one_each.values(), "orchestra/164", "world_1/178", "world_1/531"]:  # the last three are fixed
            assert expert_succeeds(sql, task), task
            assert (idle := roll_out(sql, task, "submit")).done and not idle.success and idle.score == 0

    def test_only_the_latest_result_counts_and_so_does_its_order(self, env):
        sql = env("intercode_sql")
        gold = sql._tasks[POKER]["gold"]
        assert roll_out(sql, POKER, gold + ";", "Submit").success
        assert roll_out(sql, POKER, gold, "SELECT nothing", "submit").score == 0
        last = roll_out(sql, POKER, gold + " LIMIT 4", "submit")
        assert (last.success, last.score) == (False, 0.8)

    def test_an_empty_answer_needs_the_right_columns(self, env):
        sql = env("intercode_sql")
        task = next(
            task
            for task in sql._tasks
            if "wta" in task and roll_out(sql, task, sql._tasks[task]["gold"]).observation == "[]"
        )
        assert sql.step("submit").success
        cheat = roll_out(sql, task, "SELECT 1 WHERE 0", "submit")
        assert (cheat.success, cheat.score) == (False, 1)

    def test_the_schema_is_shown_on_request(self, env):
        assert "Table people: People_ID, Nationality" in env("intercode_sql", schema=True).reset(POKER)
        assert "People_ID" not in env("intercode_sql").reset(POKER)

    def test_shared_data_cannot_be_changed(self, env):
        sql = env("intercode_sql")
        assert "denied" in roll_out(sql, POKER, "DELETE FROM poker_player").observation
        assert sql.step("SELECT COUNT(*) FROM poker_player").observation == "[(5,)]"

    def test_floods_are_stopped(self, env):
        sql = env("intercode_sql", seconds=60)
        assert len(roll_out(sql, "world_1/178", "SELECT * FROM city").observation) < 1100
        assert "longer than" in sql.step("SELECT REPEAT(a.name, 999) FROM city a, city b").observation
        wide = "SELECT CONCAT(REPEAT(a.name, 5000), b.id, c.id) x FROM city a, city b, city c ORDER BY x"
        assert "too much room" in sql.step(wide).observation
        assert sql.step("SELECT 1").observation == "[(1,)]"

    def test_a_checkout_saved_on_windows_loads_alike_and_makes_no_account(self, server, tmp_path):
        (folder := tmp_path / "data" / "sql" / "spider").mkdir(parents=True)
        for name, head in (
            ("ic_spider_dev.json", ""),
            ("ic_spider_dbs.sql", "CREATE USER x;\nGRANT ALL ON *.* TO x;\n"),
        ):
            text = head + _find(Path(os.environ["INTERCODE_DATA"]), name).read_text(encoding="utf-8")
            (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert _load(tmp_path) == _load(Path(os.environ["INTERCODE_DATA"]))


@pytest.mark.benchmark
class TestLifelong:
    @pytest.mark.parametrize("task", "0123")
    def test_the_reference_succeeds_and_doing_nothing_does_not(self, env, task):
        db = env("lifelong_db")
        assert expert_succeeds(db, task)
        assert not roll_out(db, task, "Final Answer: done").success

    def test_a_change_is_judged_by_the_table(self, env):
        db = env("lifelong_db")
        assert roll_out(
            db, "1", "DELETE FROM birds WHERE id = 3", "DELETE FROM birds WHERE id = 4", "final answer:"
        ).success
        assert not roll_out(db, "1", "DELETE FROM birds", "Final Answer: done").success

    @pytest.mark.parametrize(
        ("reply", "action"),
        [
            ("Action: Operation\n```sql\nSELECT 1;\n```", "SELECT 1;"),
            ("<think>Final Answer: no</think>Action: Answer\nFinal Answer: [(1,)]", "Final Answer: [(1,)]"),
            ("<action>```SQL SELECT 1```</action>", "SELECT 1"),
        ],
    )
    def test_upstream_replies_are_read(self, env, reply, action):
        assert env("lifelong_db").parse(reply) == action

    def test_episodes_cannot_see_each_other(self, env):
        one, other = env("lifelong_db"), env("lifelong_db")
        other.reset("0")
        assert roll_out(one, "0", "DELETE FROM task_db.birds").observation == "OK. Rows changed: 4"
        assert other.step("SELECT COUNT(*) FROM birds").observation == "[(4,)]"
        assert one.step("SHOW DATABASES").observation.count("task_db") == 1
        for statement in (f"SELECT * FROM {other._database.name}.birds", "SELECT * FROM mysql.user"):
            assert "denied" in one.step(statement).observation
        assert roll_out(one, "0", "SELECT COUNT(*) FROM birds").observation == "[(4,)]"

    def test_observations_do_not_depend_on_the_slot_or_the_hour(self, env):
        actions = ["SELECT * FROM nope", "SELECT DATABASE(), USER(), RAND(), NOW(6)", "SELECT FROM " + "task_db " * 9]
        one, other = env("lifelong_db"), env("lifelong_db")
        assert [roll_out(one, "0", action) for action in actions] == [
            roll_out(other, "0", action) for action in actions
        ]

    @pytest.mark.parametrize(
        "statement",
        [
            "SET PASSWORD = 'x'",
            "/* SELECT */ ALTER USER USER() IDENTIFIED BY 'x'",
            "/*!SET PASSWORD = 'x' */ -- \nSELECT",
            "SELECT 1; SET PASSWORD = 'x'",
            "SET max_execution_time = 0",
            "SELECT /*+ SET_VAR(sort_buffer_size = 1000000000) */ 1",
            "DROP TABLE birds",
            "INSERT INTO birds SELECT a.* FROM birds a, birds b, birds c, birds d, birds e, birds f",
            "UPDATE birds SET kind = REPEAT('x', 60000)",
            "SELECT 1" + " " * 100_000 + "+ 1",
            "SELECT '\ud800\0",
        ],
        ids=lambda statement: ascii(statement[:30]),
    )
    def test_a_refused_statement_changes_nothing(self, env, statement):
        db = env("lifelong_db", seconds=60)
        assert not roll_out(db, "1", statement).valid
        assert db.step("-- the jays\n" + db.expert()).valid and db.step("Final Answer: done").success

    @pytest.mark.parametrize(
        "statement", ["SELECT BENCHMARK(1e15, 1 + 1)", "UPDATE birds SET grams = IF(id < 3, 0, SLEEP(9999))"]
    )
    def test_a_slow_statement_is_stopped_and_undone(self, env, server, statement):
        db = env("lifelong_db", seconds=0.5)
        assert "stopped after 0.5 seconds" in roll_out(db, "0", statement).observation
        assert ask(server, f"SELECT SUM(grams) FROM {db._database.name}.birds") == [355]


@pytest.mark.benchmark
class TestServer:
    @pytest.mark.parametrize("name", ["intercode_sql", "lifelong_db"])
    def test_the_check_passes(self, server, name):
        assert check(name, {}, 2)

    def test_episodes_leave_nothing_behind(self, env, server):
        db, sql = env("lifelong_db"), env("intercode_sql")
        counts = set()
        for _ in range(4):
            roll_out(db, "0", "SELECT 1"), roll_out(sql, POKER, "SELECT 1")
            counts.add((*map(len, contents(server)), psutil.Process().num_fds()))
        assert len(counts) == 1

    def test_workers_share_the_server_and_a_killed_one_is_cleaned_up(self, server):
        before = contents(server)
        with closing(Pool("lifelong_db", {}, 2)) as pool:
            for slot in range(3):
                pool.call(slot, "reset", "0").result()
            assert len(contents(server)[0]) == len(before[0]) + 3
            for worker in psutil.Process().children():
                if "envs.pool" in worker.cmdline() and server._variable in worker.environ():
                    worker.kill()
                    worker.wait()
            eventually(lambda: contents(server) == before)

    def test_a_crashed_server_leaves_the_episode_out_and_comes_back(self, env, server):
        sql = env("intercode_sql")
        sql.reset(POKER)
        mysqld = psutil.Process(int(Path(ask(server, "SELECT @@pid_file")[0]).read_text()))
        execute = sql._database._execute

        def crash_and_execute(*arguments):
            mysqld.kill()
            eventually(lambda: gone(mysqld))
            return execute(*arguments)

        with patch.object(sql._database, "_execute", crash_and_execute), pytest.raises(EndpointError, match="MySQL"):
            sql.step("SHOW TABLES")
        assert expert_succeeds(sql, POKER)

    def test_nothing_listens_on_the_network_or_outlives_kill_9(self, server):
        with start_owner({}) as owner:
            children = psutil.Process(owner.pid).children(recursive=True)
            (mysqld,) = (child for child in children if child.name() == "mysqld")
            (socket,) = {Path(connection.laddr) for connection in mysqld.net_connections("all")}
            mode = socket.parent.stat().st_mode
            os.killpg(owner.pid, signal.SIGKILL)
        assert socket.name == "socket" and mode & 0o077 == 0
        eventually(lambda: all(map(gone, children)) and not socket.parent.exists())

    def test_a_named_server_is_left_as_it_was_found(self, server, monkeypatch):
        for statement in ("CREATE DATABASE cleanopd0", "CREATE USER me IDENTIFIED BY 'é1'", "CREATE USER guest"):
            ask(server, statement)
        ask(server, "GRANT ALL ON *.* TO me WITH GRANT OPTION")
        before, address = contents(server), f"me@{server._folder}/socket"
        monkeypatch.delenv("MYSQL_PWD", raising=False)
        with pytest.raises(UsageError, match="MYSQL_PWD"):
            make("intercode_sql", {"server": address})
        with closing(make("lifelong_db", {"server": f"guest@{server._folder}/socket"})) as db:  # noqa: SIM117
            with pytest.raises(UsageError, match="all privileges"):
                db.reset("0")
        monkeypatch.setenv("MYSQL_PWD", "é1")
        with closing(make("intercode_sql", {"server": address})) as sql:
            assert expert_succeeds(sql, POKER) and contents(server) != before
        assert contents(server) == before and not sql._database.server._folder.exists()
        with start_owner({"server": address}) as owner:
            during = contents(server)
            os.killpg(owner.pid, signal.SIGKILL)
        assert during != before
        eventually(lambda: contents(server) == before)

    @pytest.mark.parametrize("name", ["intercode_sql", "lifelong_db"])
    @pytest.mark.parametrize(
        "arguments", [{"reasoning": "no"}, {"seconds": 0}, {"seconds": "5"}, {"server": 3}, {"server": "me:secret@/x"}]
    )
    def test_bad_arguments_are_refused(self, server, name, arguments):
        with pytest.raises(UsageError, match=f"--env_args: {next(iter(arguments))} must") as refusal:
            make(name, arguments)
        assert "secret" not in str(refusal.value)

    def test_missing_or_foreign_data_is_refused(self, server, monkeypatch, tmp_path):
        for name, variable in (("intercode_sql", "INTERCODE_DATA"), ("lifelong_db", "LIFELONG_DATA")):
            for value in ("", str(tmp_path)):
                monkeypatch.setenv(variable, value)
                with pytest.raises(UsageError, match=f"set {variable}"):
                    make(name)
        monkeypatch.setenv("LIFELONG_DATA", write_tasks(tmp_path, [{"question": "?"}]))
        (tmp_path / "ic_spider_dev.json").write_text(json.dumps([{"query": "?"}]))
        (tmp_path / "ic_spider_dbs.sql").touch()
        monkeypatch.setenv("INTERCODE_DATA", str(tmp_path))
        for name in ("intercode_sql", "lifelong_db"):
            with pytest.raises(UsageError, match="the upstream"):
                make(name)

    def test_a_missing_or_broken_mysqld_is_explained(self, server, monkeypatch, tmp_path):
        monkeypatch.setattr("envs.sql._server._KEEPERS", {})
        monkeypatch.setattr("envs.sql._server._USERS", Counter())
        monkeypatch.delenv(server._variable)
        monkeypatch.setenv("PATH", str(tmp_path))
        with pytest.raises(UsageError, match="conda install"):
            make("intercode_sql")
        (tmp_path / "mysqld").write_text("#!/bin/sh\necho no such option\nexit 2\n")
        (tmp_path / "mysqld").chmod(0o755)
        with closing(make("intercode_sql")) as sql, pytest.raises(UsageError, match="no such option"):
            sql.reset(POKER)
        assert not sql._database.server._folder.exists()


@pytest.mark.benchmark
def test_a_cut_off_thought_changes_neither_the_answer_nor_the_table(env):
    spider, lifelong = env("intercode_sql"), env("lifelong_db")
    spider.reset(POKER)
    while (action := spider.expert()) != "submit":
        spider.step(action)
    assert not spider.step(spider.parse("<think>Perhaps <action>SELECT 1</action>")).valid
    assert spider.step("submit").success

    lifelong.reset(lifelong.splits()["train"][0])
    before = lifelong._table_hash()
    assert not lifelong.step(lifelong.parse(f"<think>```sql\nDELETE FROM {lifelong._task.table}\n```")).valid
    assert lifelong._table_hash() == before
