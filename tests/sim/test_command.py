import json
import platform
import signal
from html.parser import HTMLParser

import msgspec
import pytest
import typer
from typer.testing import CliRunner

import kvactors as kv
from kvactors import sim
from kvactors.backends.devices import present_devices
from kvactors.cli.simulate import simulate
from kvactors.sim import summary


@pytest.fixture
def run(tiny):
    app = typer.Typer()
    app.command()(simulate)

    def run(*arguments):
        quick = ["-m", tiny, "-d", "CPU", "--kv-budget", "8MiB", "--think", 0, "--max-tokens", 4]
        return CliRunner().invoke(app, list(map(str, [*quick, *arguments])), catch_exceptions=False)

    return run


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_a_file_replays_whole_and_bad_records_can_be_skipped(run, tmp_path):
    path = tmp_path / "[bold]chats.jsonl"
    path.write_text('{"turns": ["a", "b"]}\n{"turns": ["c"]}\n[{"role": "\\u001b[2J"}]\n', encoding="utf-16")
    with pytest.raises(kv.InvalidRequest, match="line 3"):
        run(path)
    result = run(path, "--skip-bad", "--json")
    (report,) = msgspec.json.decode(result.stdout, type=sim.Sweep).runs
    assert (result.exit_code, report.users_finished, report.requests) == (0, 2, 3)
    assert "[bold]chats.jsonl, line 3" in result.stderr
    assert "\x1b[2J" not in result.stderr


def test_a_file_of_more_records_than_there_may_be_users_replays_its_start(run, tmp_path, monkeypatch):
    monkeypatch.setitem(simulate.__wrapped__.__globals__, "MAX_USERS", 2)
    (path := tmp_path / "chats.jsonl").write_text('{"turns": ["a"]}\n' * 3)
    assert json.loads(run(path, "--json").stdout)["runs"][0]["users_finished"] == 2


def test_a_sweep_as_tables_and_as_a_page_on_which_text_stays_text(run, tmp_path):
    page = tmp_path / "report.html"
    result = run("--users", "1,3", "--goal-ttft", 3600, "--goal-itl", 3600, "--html", page)
    for text in (result.stdout, Page(page.read_text("utf-8")).text):
        assert all(part in text for part in ("Holds 3 users", "First token, p99", "Goodput", "CPU (paged)"))
    assert Page(page.read_text("utf-8")).tags.count("svg") == 4 + 2 * 4

    (report,) = msgspec.json.decode(run("--users", 1, "--json").stdout, type=sim.Sweep).runs
    markup = '</title><script src="x"></script>'
    shown = Page(sim.html_report(msgspec.structs.replace(report, model=markup, errors={markup: 1})))
    assert f"simulation of {markup}" in shown.text and f"like this. {markup}" in shown.text
    assert "script" not in shown.tags and not shown.attributes & {"src", "href"}


def test_ctrl_c_in_a_sweep_keeps_the_finished_runs(run, tmp_path, monkeypatch):
    simulate = sim.simulate

    async def interrupted(runtime, load, *arguments, **more):
        if load.users == 2:
            signal.raise_signal(signal.SIGINT)
        return await simulate(runtime, load, *arguments, **more)

    monkeypatch.setattr("kvactors.sim.run.simulate", interrupted)
    page, goal = tmp_path / "report.html", ["--goal-ttft", 3600.125, "--goal-itl", 0.01234]
    result = run("--users", "1,2,5", "--turns", 1, "--json", "--html", page, "--rewind", 0.1234567, *goal)
    sweep = msgspec.json.decode(result.stdout, type=sim.Sweep)
    assert (result.exit_code, [run.load.users for run in sweep.runs], sweep.unfinished) == (130, [1], [2, 5])
    text = Page(page.read_text("utf-8")).text
    assert "Not measured: 2 users, 5 users." in text
    as_given = ("within 3600.125 s", "every 12.34 ms", "rewind 12.34567%", "at most 1 turn.")
    machine = (platform.node(), present_devices()["CPU"], f"{sweep.runs[0].started:%Y-%m-%d at %H:%M}")
    assert [part for part in (*as_given, *machine) if part not in text] == []


def test_when_every_request_fails_there_is_still_a_report(run, tmp_path):
    result = run("--users", "1,2", "--max-context", 16, "--html", tmp_path / "report.html")
    assert result.exit_code == 1
    assert "ContextOverflow" in result.stdout and "Does not hold 1 user" in result.stdout
    assert "ContextOverflow" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--users", "1,000"], "--users takes"),
        (["--users", "100001"], "--users takes"),
        (["--workers", "2"], "need --ray"),
        (["--html", "absent/report.html"], "folder that exists"),
        (["chats.json", "--html", "chats.json"], "would overwrite"),
        (["--abandon", "5"], "abandon"),
    ],
)
def test_bad_arguments_name_the_cause(run, arguments, cause):
    with pytest.raises(kv.InvalidRequest, match=cause):
        run(*arguments)


def test_units():
    assert [summary.seconds(value) for value in (0.0012, 0.25, 1.25, 75)] == [
        "1.2 ms",
        "250 ms",
        "1.25 s",
        "75.0 s",
    ]
    assert [summary.size(value) for value in (0, 2**19, 2**28, 2**31)] == [
        "0 MiB",
        "0.5 MiB",
        "256 MiB",
        "2.00 GiB",
    ]


@pytest.mark.cluster
def test_on_ray(run):
    (report,) = json.loads(run("--ray", "--users", 12, "--json").stdout)["runs"]
    assert (report["users_finished"], report["errors"]) == (12, {})
    assert [(d["name"], d["generated_tokens"] > 0) for d in report["devices"]] == [
        ("W0/CPU", True),
        ("W1/CPU", True),
    ]
