"""report.html: what it shows, that text stays text, and that its size and cost are bounded."""

import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
import yaml
from pytest import approx

from common.run import report

ROOT = Path(__file__).parent.parent
MARKUP = '</pre></title></svg>"><script>document.title=1</script><img src=none.png>&lt;'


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


def curve(svg, number=0, shape="polyline"):
    """A curve's points, read off the chart by its own labels, as a person would."""
    labels = [(label, float(label.text.split()[-1].replace(",", ""))) for label in svg.iter("text")]
    levels = [(float(label.get("y")) - 4, value) for label, value in labels if label.get("text-anchor") == "end"]
    updates = [(float(label.get("x")), value) for label, value in labels if label.get("text-anchor") == "middle"]

    def value(place, ticks):
        (first, low), (last, high) = ticks[0], ticks[-1]
        return low + (float(place) - first) * (high - low) / (last - first)

    points = [point.split(",") for point in svg.findall(f"g/{shape}")[number].get("points").split()]
    return [value(x, updates) for x, _ in points], [value(y, levels) for _, y in points]


def everything_says(words, folder, count=1):
    """A run in which each text that can reach the page is `words`, `count` times over."""
    names = [f"{i}{words}" for i in range(count)]
    turns = [turn(words, observation=words), turn(words, [4.0] * 2 * count, tokens=[words, " "] * count)] * count
    episodes = [
        episode(i, [1], label=words[i:], task=words, opening=words, privileged=words, turns=turns) for i in (1, 9)
    ]
    measured = {"success": 0.5, "by_type": {name: {"success": 1, "episodes": 1} for name in [*names, "other"]}}
    section = {"title": words, "caption": words}
    return fill(
        folder,
        config={"student": words, "env": words, "updates": words, **dict.fromkeys(names, words)},
        picture=[section | {"curves": names}, section | {"text": words}, section | {"table": [names] * 2}] * count,
        result=dict.fromkeys(names, words),
        metrics=[{"update": i, "event": words, "seconds": 1, **dict.fromkeys(names, i)} for i in range(1, count + 2)],
        evaluations=[{"update": 0, "splits": dict.fromkeys(names, measured)}],
        episodes=episodes,
    )


def test_the_result_and_the_curves_show_the_logs(tmp_path):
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
    success, own = root.findall(".//*[@id='curves']//svg")
    assert curve(success) == (approx([1, 3, 5, 6], abs=0.01), approx([0.2, 0.1, 0.9, 0.4], abs=0.01))
    assert curve(success, 1) == (approx([0, 5], abs=0.01), approx([0.125, 0.75], abs=0.01))
    assert curve(own)[1] == approx([-3, -6, -9, -12, -15, -18], abs=0.05)
    mark = success.find("path[@class='event']")
    assert text(mark) == "teacher withdrawn, at update 3"
    assert mark.get("d").startswith(f"M{success.findall('g/circle')[1].get('cx')} ")
    assert "Finished after update 6" in text(page(fill(tmp_path, result={"format": 1})))


@pytest.mark.parametrize("values", [[0, 0], [7, 7], [-1e-9, -1e-9], [1e-300, 0], [-1e140, 1e140], [1, 1 + 1e-15]])
def test_any_range_of_values_stays_inside_its_chart(tmp_path, values):
    root = page(fill(tmp_path, metrics=[{"update": i, "loss": value} for i, value in enumerate(values, 1)]))
    heights = [float(dot.get("cy")) for dot in root.iter("circle")]
    assert len(heights) == 2 and all(0 < height < 170 for height in heights)


def test_thinning_keeps_the_mean_and_a_single_spike(tmp_path):
    metrics = [{"update": i, "loss": 100 if i == 7777 else 20 * (i % 2)} for i in range(1, 20_001)]
    root = page(fill(tmp_path, metrics=metrics))
    updates, means = curve(svg := root.find(".//svg"))
    assert len(updates) <= 250 and means == approx([10] * len(means), abs=1.5) and "Thinned out" in text(root)
    height, update = max(zip(*curve(svg, shape="polygon")[::-1], strict=True))
    assert (height, update) == (approx(100, abs=0.2), approx(7777, abs=80))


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


def test_the_methods_picture(tmp_path):
    picture = [
        {"title": "Schedule", "caption": "It falls.", "curves": ["weight", "never logged"]},
        {"title": "Tree", "caption": "", "text": "root\n|  leaf"},
        {"title": "Scores", "caption": "", "table": [["hint", "U"], ["plan", 0.123456], [None, 12000]]},
    ]
    metrics = [{"update": i, "weight": 1 / i} for i in (1, 2, 4)]
    method = page(fill(tmp_path, picture=picture, metrics=metrics)).find(".//*[@id='method']")
    assert [title.text for title in method.iter("h3")] == ["Schedule", "Tree", "Scores"] and "It falls." in text(method)
    assert curve(method.find(".//svg"))[1] == approx([1, 0.5, 0.25], abs=0.01)
    assert method.find("pre").text == "root\n|  leaf"
    assert rows(method) == [["hint", "U"], ["plan", "0.1235"], ["", "12,000"]]


def test_missing_files_and_half_written_lines(tmp_path):
    assert "Nothing has been evaluated" in text(page(tmp_path))
    fill(tmp_path, metrics=[{"update": 1, "loss": 1}], episodes=[episode(1)])
    whole = text(page(tmp_path))
    for name in ("metrics.jsonl", "evaluations.jsonl", "episodes.jsonl", "picture.json", "result.json"):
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


@pytest.mark.parametrize(("size", "count"), [(50_000, 2), (700, 40)])
def test_the_page_stays_under_5_mb_whatever_the_text(tmp_path, size, count):
    root = page(everything_says('"' * size, tmp_path, count))  # the character that takes most bytes in HTML
    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    assert len(summaries(root)) == 2 and "characters left out" in text(root)


def test_long_episodes_lose_their_middle_and_say_so(tmp_path):
    draw = random.Random(0)
    long = turn("start " + "x " * 3000 + "action", [draw.gauss(0, 2) for _ in range(3002)])
    log = [episode(u, [1], label=f"role {i}", turns=[long] * 5) for u in (1, 2) for i in range(5)]
    log[0]["turns"] = [turn(observation="y" * 4000)] * 200 + [long] + [turn(observation="y" * 4000)] * 200
    root = page(fill(tmp_path, episodes=log))
    assert (tmp_path / "report.html").stat().st_size < 2_800_000
    first = root.find(".//*[@class='episode']")
    assert re.search(r"201start x.* \[… 1,4\d\d tokens left out …\] .* x action", text(first))
    gaps = [int(count) for count in re.findall(r"(\d+) turns left out", text(first))]
    assert len(gaps) == 2 and sum(gaps) + len(first.findall(".//*[@class='turn']")) == 401


@pytest.mark.parametrize("gigabytes", [1, 50])
def test_only_a_fixed_part_of_the_episodes_is_read(tmp_path, monkeypatch, gigabytes):
    fill(tmp_path, episodes=[episode(1, opening="x" * 300)] * 3000)
    with (tmp_path / "episodes.jsonl").open("r+b") as file:
        file.seek(gigabytes * 10**9)  # a hole, which takes no room on the disk
        file.write(f"\n{json.dumps(episode(900, opening='x' * 3_000_000))}\n".encode())
    counts, plain_open = [], Path.open

    class Counted(io.FileIO):
        def readinto(self, buffer):
            counts.append(super().readinto(buffer))
            assert sum(counts) < 20_000_000
            return counts[-1]

    def counted_open(path, *arguments, **options):
        counted = path.name == "episodes.jsonl"
        return io.BufferedReader(Counted(path)) if counted else plain_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", counted_open)
    assert [summary.split()[1] for summary in summaries(page(tmp_path))] == ["1", "900"] and counts
    (tmp_path / "episodes.jsonl").unlink()


def test_the_command_imports_nothing_heavy_and_refuses_another_folder(tmp_path):
    def command():
        arguments = [sys.executable, "-X", "importtime", "-m", "tools.report", tmp_path]
        return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)

    done = command()
    assert done.returncode == 2 and "is not a run folder" in done.stderr
    fill(tmp_path)
    done = command()
    assert done.returncode == 0 and (tmp_path / "report.html").is_file()
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "yaml" in imported and not imported & {"torch", "matplotlib", "numpy"}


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
    assert not [element for element in root.iter() if element.get("src") or element.get("href", "#")[0] != "#"]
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
