"""report.html and curve.png: what they show, that text stays text, and that their size and cost are bounded."""

import json
import os
import random
import re
import runpy
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
import yaml
from matplotlib.figure import Figure
from pytest import approx

from common.run import charts, files, report

pytestmark = pytest.mark.draws
MARKUP = '</pre></title></svg>"><script>document.title=1</script><img src=none.png>&lt;$5_^$'


def turn(reply="go north", log_ratios=None, **more):
    scored = {"tokens": re.findall(r" ?[^ ]+", reply), "pull": log_ratios} if log_ratios else {}
    return {"reply": reply, "observation": "A room.", "valid": True, "mistake": None, **scored, **more}


def episode(update, log_ratios=None, **more):
    hint = {"privileged": f"hint {update}"} if log_ratios else {}
    usual = {"task": f"task {update}", "opening": "Find it.", "success": False, "ending": "done", "score": None}
    return {"update": update, **usual, "turns": [turn(log_ratios=log_ratios)], **hint, **more}


def fill(folder, config=None, picture=None, result=None, **logs):
    (folder / "config.yaml").write_text(yaml.safe_dump(config or {"student": "tiny", "updates": 10}))
    for name, value in ("picture", picture and {"format": 1, "sections": picture}), ("result", result):
        if value:
            (folder / f"{name}.json").write_text(json.dumps(value))
    for name, records in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def tree(html):
    builder = TreeBuilder()

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attributes):
            builder.start(tag, dict(attributes))
            if tag == "meta":
                builder.end(tag)

        handle_endtag, handle_data = staticmethod(builder.end), staticmethod(builder.data)

    Parser().feed(html.strip())
    return builder.close()


def page(folder):
    report.write(folder)
    return tree((folder / "report.html").read_text(encoding="utf-8"))


def text(element):
    return "".join(element.itertext())


def rows(element):
    return [[text(cell) for cell in row] for row in element.iter("tr")]


def summaries(root):
    return [text(summary) for summary in root.findall(".//*[@class='episode']/summary")]


@pytest.fixture
def drawn(monkeypatch):
    """The charts of each figure that is saved, by title."""
    figures, save = [], Figure.savefig

    def spy(figure, *arguments, **options):
        figures.append({axes.get_title("left"): axes for axes in figure.axes})
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", spy)
    return figures


def legend(axes):
    return [label.get_text() for label in axes.get_legend().get_texts()]


def everything_says(words, folder, count=1):
    """A run in which each text that can reach the page is `words`, `count` times over."""
    names = [f"{i}{words}" for i in range(min(count, 2))]
    turns = [turn(words, observation=words), turn(words, [4.0] * 2, tokens=[words, " "])] * count
    episodes = [
        episode(i, [1], label=words[i:], task=words, opening=words, privileged=words, turns=turns) for i in (1, 9)
    ]
    measured = {"success": 0.5, "by_type": {name: {"success": 1, "episodes": 1} for name in [*names, "other"]}}
    section = {"title": words, "caption": words}
    return fill(
        folder,
        config={"student": words, "env": words, "updates": words, **dict.fromkeys(names, words)},
        picture=[section | {"curves": names}, section | {"text": words}, section | {"table": [names] * 2}]
        + [section | {"text": words}] * count,
        result=dict.fromkeys(names, words),
        metrics=[{"update": i, "event": words, "seconds": 1, **dict.fromkeys(names, i)} for i in (1, 2)],
        evaluations=[{"update": 0, "splits": dict.fromkeys(names, measured)}],
        episodes=episodes,
    )


def test_the_result_and_the_curves_show_the_logs(tmp_path, drawn):
    values = [0.2, None, 0.1, float("nan"), 0.9, 0.4]
    metrics = [
        {"update": i, "success": v, "env_steps": 700, "seconds": 2, "kl": -3 * i} for i, v in enumerate(values, 1)
    ]
    metrics[2]["event"] = "teacher withdrawn"
    measured = {"interval": [0.5, 0.9], "valid_actions": 0.99, "episodes": 64}
    evaluations = [{"update": u, "splits": {"test": {"success": s, **measured}}} for u, s in [(0, 0.125), (5, 0.75)]]
    root = page(fill(tmp_path, metrics=metrics, evaluations=evaluations))
    assert "Unfinished, at update 6 of 10: 4,200 environment steps and 12.0 seconds" in text(root)
    assert rows(root.find(".//*[@id='result']"))[1] == ["test", "12.5%", "75.0%", "50.0% to 90.0%", "99.0%", "64"]
    assert rows(root.find(".//*[@id='settings']"))[1:] == [["student", "tiny"], ["updates", "10"]]
    assert "seconds 2" in text(root.find(".//*[@id='diagnostics']")) and "environment errors" not in text(root)
    success = drawn[0]["success"]
    training, test, mark = (line.get_xydata().tolist() for line in success.lines)
    assert training == [[1, 0.2], [3, 0.1], [5, 0.9], [6, 0.4]] and test == [[0, 0.125], [5, 0.75]] and mark[0][0] == 3
    assert legend(success) == ["training", "test", "teacher withdrawn, at update 3"]
    assert list(drawn[0]["kl"].lines[0].get_ydata()) == [-3, -6, -9, -12, -15, -18]
    assert "Finished after update 6" in text(page(fill(tmp_path, result={"format": 1})))


def test_a_metrics_place_depends_on_neither_its_name_nor_its_order(tmp_path, drawn):
    names = ["early", "loss", "teacher_success", "seconds", "reply_errors", "info/coins", "late", "success"]
    evaluations = [{"update": 0, "splits": {"test": {"success": 0, "info/keys": 2, "tasks": 4}}}]
    own = ["success", "early", "info/coins", "info/keys", "late", "teacher_success"]
    for order in names, names[::-1]:
        metrics = [{"update": i, **dict.fromkeys(order, i / 4)} for i in (1, 2)]
        report.write(fill(tmp_path, metrics=metrics, evaluations=evaluations))
        charts.draw_curve(tmp_path)
        assert [list(figure) for figure in drawn[-3:]] == [own, ["reply_errors", "loss", "seconds"], [*own, "loss"]]
        assert legend(drawn[-1]["success"]) == ["training", "test"]


def test_rates_say_how_many_episodes_were_left_out(tmp_path, drawn):
    by_update = {0: {"env_faults": 3}, 2: {"env_faults": 0, "reply_errors": 1}}
    evaluations = [{"update": u, "splits": {"test": {"success": 0.5, **counts}}} for u, counts in by_update.items()]
    root = page(fill(tmp_path, metrics=[{"update": 1, "success": 0, "env_faults": 4}], evaluations=evaluations))
    header, *counts = rows(root.findall(".//table")[1])
    assert "left out" in header[2] and counts == [["test", "0", "3", "0"], ["test", "2", "0", "1"]]
    assert list(drawn[0]) == ["success (episodes left out for environment errors: 7)"]


def test_rewards_types_of_task_and_pass_at_k(tmp_path):
    def measured(rate):
        by_type = {"cook": {"success": rate, "episodes": 3}, "wash": {"success": 0, "episodes": 1}}
        return {"success": rate / 2, "reward": rate - 1, "by_type": by_type}

    evaluations = [
        {"update": u, "splits": {"test": measured(u / 10) | {"no_memory": {"success": 0.1}}}} for u in (2, 8)
    ]
    result = {"pass_at_k": {"secret": {"1": 0.25, "2": None}}, "withdrawn_at": 7, "password": "canary"}
    shown = rows(page(fill(tmp_path, evaluations=evaluations, result=result)).find(".//*[@id='result']"))
    for row in (
        ["test, with no memory", "10.0%", "10.0%", "", "", ""],
        ["test", "-0.8", "-0.2"],
        ["test", "cook", "20.0%", "80.0%", "3"],
        ["split", "pass@1", "pass@2"],
        ["secret", "25.0%", ""],
        ["password", "[secret]"],
        ["withdrawn_at", "7"],
    ):
        assert row in shown
    shown = rows(page(fill(tmp_path, evaluations=evaluations[1:])))
    assert ["test", "cook", "80.0%", "3"] in shown and ["test", "40.0%", "", "", ""] in shown


def test_names_are_drawn_as_text_without_escape_codes_or_keys(tmp_path, drawn, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "canary-12345")
    name, shown = "_$5_^$ \x1b漢 canary-12345", "_$5_^$ \\x1b漢 [secret]"
    turns = [turn("canary-12345", [1, 1], tokens=["canary-", "12345"])]
    fill(
        tmp_path,
        config={"student": "tiny", "env_args": {"password": "canary"}},
        metrics=[{"update": 1, "event": name, name: 1}],
        evaluations=[{"update": 0, "splits": {name: {"success": 1}}}],
        episodes=[episode(1, opening="x" * 2995 + "canary-12345" + "x" * 2000, turns=turns)],
    )
    root = page(tmp_path)
    assert "canar" not in text(root) and shown in map(text, root.iter("text"))
    charts.draw_curve(tmp_path)
    assert shown in drawn[-1] and legend(drawn[-1]["success"]) == [shown, f"{shown}, at update 1"]


def test_any_range_of_values_stays_inside_its_chart(tmp_path, drawn):
    ranges = [[0, 0], [7, 7], [-1e-9, -1e-9], [1e-300, 0], [-1e140, 1e140], [1, 1 + 1e-15]]
    page(fill(tmp_path, metrics=[{"update": i + 1, **{str(r): r[i] for r in ranges}} for i in (0, 1)]))
    for values in ranges:
        low, high = drawn[0][str(values)].get_ylim()
        assert low <= min(values) and max(values) <= high and low < high


def test_thinning_keeps_the_mean_and_a_single_spike(tmp_path, drawn):
    metrics = [{"update": i, "loss": 100 if i == 7777 else 20 * (i % 2)} for i in range(1, 20_001)]
    page(fill(tmp_path, metrics=metrics))
    axes = drawn[0]["loss"]
    assert list(axes.lines[0].get_ydata()) == approx([10] * 250, abs=1.5) and "mean and range" in legend(axes)[0]
    update, height = max(axes.collections[0].get_paths()[0].vertices, key=lambda point: point[1])
    assert (height, update) == (100, approx(7777, abs=80))


def test_each_token_has_the_colour_and_the_value_of_its_log_ratio(tmp_path):
    turns = [turn("a b c d e f", [5.0, 0.5, 0.01, -0.2, -1.5, None]), turn("unscored", valid=False)]
    shown = page(fill(tmp_path, episodes=[episode(1, [1], turns=turns)])).find(".//*[@class='episode']")
    scored, plain = shown.findall(".//*[@class='turn']")
    assert [(span.text, span.get("class"), span.get("title")) for span in scored.iter("span")] == [
        ("a", "u4", "+5"),
        (" b", "u2", "+0.5"),
        (" c", None, "+0.01"),
        (" d", "d1", "-0.2"),
        (" e", "d3", "-1.5"),
        (" f", None, "no value"),
    ]
    assert [text(part) for part in plain] == ["2", "unscored", "invalid"]
    assert text(shown.find(".//aside/pre")) == "hint 1" and "mean log-ratio +0.762" in text(shown)


def test_each_label_is_shown_early_and_late(tmp_path):
    labels = ["select", "execute", "write", "maintain"]
    log = [e for u in range(1, 21) for e in [episode(u), episode(u), *(episode(u, [1, 1], label=x) for x in labels)]]
    shown = {tuple(summary.split()[1:3]) for summary in summaries(page(fill(tmp_path, episodes=log)))}
    assert shown == {(update, label) for update in ("1", "20") for label in labels}


def test_after_a_withdrawal_the_last_scored_episode_and_the_newest_are_shown(tmp_path):
    log = [e for u in range(1, 21) for e in [episode(u), *[episode(u, [1, 1])] * (u <= 14)]]
    shown = [(summary.split()[1], "log-ratio" in summary) for summary in summaries(page(fill(tmp_path, episodes=log)))]
    assert shown == [("1", True), ("2", True), ("14", True), ("20", False)]


def test_an_episode_that_was_logged_twice_is_shown_once(tmp_path):
    (summary,) = summaries(page(fill(tmp_path, episodes=[episode(1), episode(1, [1, 1])])))
    assert "mean log-ratio +1" in summary


def test_the_methods_picture(tmp_path, drawn):
    picture = [
        {"title": "Schedule", "caption": "It falls.", "curves": ["weight", "never logged"]},
        {"title": "Tree", "caption": "", "text": "root\n|  leaf"},
        {"title": "Scores", "caption": "", "table": [["hint", "U"], ["plan", 0.123456], [None, 12000]]},
    ]
    metrics = [{"update": i, "weight": 1 / i} for i in (1, 2, 4)]
    method = page(fill(tmp_path, picture=picture, metrics=metrics)).find(".//*[@id='method']")
    assert [title.text for title in method.iter("h3")] == ["Schedule", "Tree", "Scores"] and "It falls." in text(method)
    assert list(drawn[1][""].lines[0].get_ydata()) == [1, 0.5, 0.25] and "weight" in text(method.find(".//svg"))
    assert method.find("pre").text == "root\n|  leaf"
    assert rows(method) == [["hint", "U"], ["plan", "0.1235"], ["", "12,000"]]
    charts.draw_curve(tmp_path)
    assert legend(drawn[-1]["Schedule"]) == ["weight"]


def test_missing_files_and_half_written_lines(tmp_path):
    assert "Nothing has been evaluated" in text(page(tmp_path))
    fill(tmp_path, metrics=[{"update": 1, "loss": 1}], episodes=[episode(1)])
    whole = text(page(tmp_path))
    for name in ("metrics.jsonl", "evaluations.jsonl", "episodes.jsonl"):
        with (tmp_path / name).open("ab") as file:
            file.write('{"update": 2, "task": "é'.encode()[:-1])
    assert text(page(tmp_path)) == whole


def test_a_failed_write_keeps_the_last_report(tmp_path, monkeypatch):
    report.write(fill(tmp_path))
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def full_disk(path, content, **_):
        path.write_bytes(content[:100].encode())
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", full_disk)
    with pytest.raises(OSError, match="No space"):
        report.write(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_control_characters_are_spelled_out(tmp_path):
    root = page(fill(tmp_path, episodes=[episode(1, opening="a\x00b\ud800c\u202ed\r\né漢")]))
    assert root.find(".//pre").text == "a\\x00b\\ud800c\\u202ed\né漢"


def test_the_page_stays_under_5_mb_whatever_the_text(tmp_path):
    root = page(everything_says('"' * 13_000, tmp_path, 30))  # the character that takes most bytes in HTML
    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    assert len(summaries(root)) == 2 and all(f"{what} left out" in text(root) for what in ("turns", "sections"))


def test_a_chart_of_many_curves_and_events_says_how_many_it_shows(tmp_path, drawn):
    names = [f"part {i}" for i in range(14)]
    curves = charts.Curves(
        fill(tmp_path, metrics=[{"update": i, "event": "saved", name: 1} for i, name in enumerate(names)])
    )
    curves.save([curves.together(names, "All")], tmp_path / "figure.svg")
    assert len(drawn[0]["All (first 12 of 14 curves) (first 12 of 14 events)"].lines) == 24


def test_a_figure_that_is_too_large_loses_charts_and_says_so(tmp_path):
    curves = charts.Curves(fill(tmp_path, metrics=[{"update": i, **dict.fromkeys("abcd", i % 7)} for i in range(999)]))
    whole = report._svg(curves, curves.main(), 10**6)
    cut = report._svg(curves, curves.main(), len(whole) - 5000)
    assert len(cut) < len(whole) - 5000 and "2 more charts left out" in cut and "left out" not in whole


def test_long_episodes_lose_their_middle_and_say_so(tmp_path):
    draw = random.Random(0)
    long = turn("start " + "x " * 3000 + "action", [draw.gauss(0, 2) for _ in range(3002)])
    log = [episode(u, [1], label=f"role {i}", turns=[turn("short", [1])]) for u in (1, 2) for i in range(5)]
    log[0]["turns"] = [turn(observation="y" * 4000)] * 200 + [long] + [turn(observation="y" * 4000)] * 200
    root = page(fill(tmp_path, episodes=log))
    first = root.find(".//*[@class='episode']")
    assert re.search(r"201start x.* \[… 1,\d\d\d tokens left out …\] .* x action", text(first))
    gaps = [int(count) for count in re.findall(r"(\d+) turns left out", text(first))]
    assert len(gaps) == 2 and sum(gaps) + len(first.findall(".//*[@class='turn']")) == 401


def test_a_large_log_of_episodes_is_only_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_WINDOW", 2000)
    log = [episode(update) for update in range(1, 5000)]
    fill(tmp_path, episodes=[*log, episode(5000, opening="x" * 7000)])  # the last line is longer than a window
    read = []

    def counted(path, start):
        for record, end in files.stream_lines(path, start):
            read.append(end)
            yield record, end

    monkeypatch.setattr(report, "stream_lines", counted)
    updates = [summary.split()[1] for summary in summaries(page(tmp_path))]
    assert (updates[0], updates[-1]) == ("1", "5,000") and len(read) < 150


def test_the_command_writes_the_report_or_names_the_cause(tmp_path, monkeypatch, capsys):
    def refusal():
        with pytest.raises(SystemExit, match="2"):
            runpy.run_module("tools.report", run_name="__main__")
        return capsys.readouterr().err

    (folder := tmp_path / "\x1b[2J").mkdir()
    monkeypatch.setattr(sys, "argv", ["report", str(folder)])
    assert "\\x1b[2J is not a run folder" in refusal()
    fill(folder)
    runpy.run_module("tools.report", run_name="__main__")
    assert (folder / "report.html").is_file() and "\\x1b[2J" in capsys.readouterr().out
    (folder / "metrics.jsonl").write_text("{\n")
    assert "line 1, is damaged" in refusal()


@pytest.fixture
def chromium(tmp_path_factory):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")

    def show(path, *options):
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
        flags += " --disable-component-update" + " --no-sandbox" * (os.geteuid() == 0)
        own = [f"--user-data-dir={tmp_path_factory.mktemp('profile')}", "--host-resolver-rules=MAP * ~NOTFOUND"]
        command = [program, *flags.split(), *own, *options, path.as_uri()]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300).stdout

    return show


@pytest.mark.browser
def test_in_a_browser_text_stays_text_and_no_script_could_run(tmp_path, chromium):
    report.write(everything_says(MARKUP, tmp_path))
    html = (path := tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in html and "<img" not in html
    path.write_text(html.replace("</body>", "<script>document.title='ran'</script></body>"), encoding="utf-8")
    root = tree(chromium(path, "--dump-dom"))
    assert root.find("head/title").text == tmp_path.name and len(root.findall(".//script")) == 1
    links = [value for element in root.iter() for name, value in element.items() if name.endswith(("src", "href"))]
    assert all(link.startswith("#") for link in links)
    blocks = [text(block).strip() for block in root.iter("pre")]
    assert len(blocks) > 10 and set(blocks) == {MARKUP, "A room."}


@pytest.mark.browser
@pytest.mark.parametrize("dark", [False, True])
def test_in_a_browser_tokens_are_blue_or_orange_and_readable(tmp_path, chromium, dark):
    from matplotlib.image import imread

    turns = [turn("up " * 400, [5] * 400), turn("do " * 200, [-5] * 200)]
    report.write(fill(tmp_path, episodes=[episode(1, [1], turns=turns)]))
    scheme, shot = f"--blink-settings=preferredColorScheme={int(not dark)}", tmp_path / "shot.png"
    chromium(tmp_path / "report.html", scheme, "--window-size=1100,1100", f"--screenshot={shot}")
    pixels = imread(shot)[..., :3]
    warmth = pixels[..., 0] - pixels[..., 2]
    blue, orange = pixels[warmth < -0.5], pixels[warmth > 0.5]
    assert len(blue) > 50_000 and len(blue) / len(orange) == approx(2, abs=0.5)

    def luminance(colour):  # as WCAG defines it, near enough, with its allowance for glare
        return float(colour**2.2 @ [0.2126, 0.7152, 0.0722]) + 0.05

    ordered = (flat := pixels.reshape(-1, 3))[flat.sum(1).argsort()]
    ink = luminance(ordered[-1000 if dark else 1000])
    assert (luminance(pixels[0, 0]) < 0.1) == dark
    for background in pixels[0, 0], np.median(blue, 0), np.median(orange, 0):
        assert max(ink / luminance(background), luminance(background) / ink) > 4.5
