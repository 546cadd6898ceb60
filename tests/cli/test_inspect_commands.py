import csv
import io
import json
import re
import tomllib

import pytest
import typer

from tests.report.searches import write_search
from tests.support import ROOT, run_cli
from tune_harness.cli import app
from tune_harness.display.spreadsheet import format_csv

ERROR = '=1+2, "naïve" 猫\n\x1b[31m[bold]'


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    return write_search(tmp_path_factory.mktemp("猫"), errors=[ERROR], classes=["é", "猫"])


@pytest.mark.slow
def test_status_csv_matches_journal_and_escapes_formulas(search):
    rows = list(csv.DictReader(io.StringIO(run_cli("status", search.storage.location, "--csv").stdout)))
    assert rows[0]["error"] == "'" + ERROR.replace("\x1b", r"\x1b")
    for row, trial in zip(rows[1:], search.state.trials[1:], strict=True):
        assert (row["trial"], row["state"]) == (trial.id, trial.state)
        assert (float(row["lr"]), float(row["val_accuracy"])) == (trial.params["lr"], trial.best["val_accuracy"])


@pytest.mark.parametrize("text", ["=A1", "+1+1", "-1+1", "@SUM(A1)", "\t=A1", " =A1"])
def test_format_csv_escapes_formulas(text):
    assert list(csv.reader(io.StringIO(format_csv([{text: text, "n": -1.5}])))) == [
        [f"'{text}", "n"],
        [f"'{text}", "-1.5"],
    ]


@pytest.mark.slow
def test_status_trial_shows_history_and_traceback(search):
    directory = search.storage.location
    best_trial = search.state.get_best_trial()
    lines = run_cli("status", directory, "--trial", int(best_trial.id)).stdout.splitlines()
    assert [line.split()[0] for line in lines[-12:]] == [str(epoch) for epoch in range(1, 13)]
    assert [line.split()[0] for line in lines if line.endswith("best")] == [str(best_trial.best["epoch"])]
    assert (
        json.loads(run_cli("status", directory, "--trial", best_trial.id, "--json").stdout)["history"]
        == best_trial.history
    )
    assert "no such trial" in run_cli("status", directory, "--trial", 99, code=2).stderr
    failed = run_cli("status", directory, "--trial", 0).stdout
    assert 'File "model.py", line 7' in failed
    assert "\x1b" not in failed


@pytest.mark.parametrize("flags", [[], ["--csv"]])
@pytest.mark.slow
def test_status_runs_in_ascii_locale(search, flags):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert r"na\xefve" in run_cli("status", search.storage.location, *flags, env=ascii_only).stdout


@pytest.mark.slow
def test_status_respects_no_color(search):
    def find_color_codes(no_color):
        terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": no_color}
        return re.findall(r"\x1b\[3\dm", run_cli("status", search.storage.location, env=terminal).stdout)

    assert find_color_codes("")
    assert not find_color_codes("1")


@pytest.mark.parametrize("line", ["--help", "spaces", "status DIR", "status DIR --json", "report DIR --json"])
@pytest.mark.slow
def test_quick_commands_import_no_heavy_package(search, line):
    process = run_cli(
        *(search.storage.location if word == "DIR" else word for word in line.split()),
        env={"PYTHONPROFILEIMPORTTIME": "1"},
    )
    imported = set(re.findall(r"\| +(\w+)$", process.stderr, re.MULTILINE))
    assert "typer" in imported
    assert not imported & {"torch", "ray", "pandas", "sklearn", "scipy", "optuna"}
    if "report" not in line:
        assert "numpy" not in imported


@pytest.mark.slow
def test_version_matches_pyproject():
    assert (
        run_cli("--version").stdout.split()[1]
        == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )


@pytest.mark.parametrize(
    ("prefix", "expected"), [("ret", "retrain"), ("--space lr", "lr_sweep"), ("status --cs", "--csv")]
)
@pytest.mark.slow
def test_bash_completion_completes_commands_spaces_and_flags(prefix, expected):
    environment = {"COMP_WORDS": f"tune-harness {prefix}", "COMP_CWORD": str(len(prefix.split()))}
    assert run_cli(env=environment | {"_TUNE_HARNESS_COMPLETE": "complete_bash"}).stdout.split() == [expected]


def test_manual_names_every_command_and_flag():
    program = typer.main.get_command(app)
    manual = (ROOT / "docs/commands.md").read_text()
    flags = {
        flag for command in (program, *program.commands.values()) for param in command.params for flag in param.opts
    }
    assert {flag for flag in flags if flag.startswith("--")} | {"--help"} == set(re.findall(r"`(--[a-z-]+)", manual))
    assert set(program.commands) <= set(re.findall(r"^tune-harness (\w+)", manual, re.MULTILINE))
