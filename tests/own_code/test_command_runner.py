"""`CommandRunner` on real processes, without Ray."""

import json
import time
from contextlib import closing

import pytest

from tests.own_code.scripts import START_TREE, TREE_SIZE, list_live_pids, read_pids, write_script_space
from tune_harness import HarnessError
from tune_harness.search.jobs import EndResult, EpochResult, Job, OutputResult, ProgressResult, WorkerInfo
from tune_harness.space import Space
from tune_harness.trial import command_runner

pytestmark = pytest.mark.slow


@pytest.fixture
def open_runner(tmp_path, cache):
    def create_runner(source, arguments=(), params=None):
        space = Space.load(write_script_space(tmp_path, source, arguments, params=params or {}))
        factory = command_runner.CommandWorkload.open(space).create_runner_factory(space, cache, WorkerInfo())
        return closing(factory.create_runner(Job("0000", space.get_config({}), metric="score")))

    return create_runner


def train_until_result(runner, result_class=EndResult):
    """Return the last result of each class."""
    results = {}
    while result_class not in results:
        results |= {type(result): result for result in runner.train_until(time.monotonic() + 1)}
    return results


def test_runner_passes_shell_syntax_verbatim(open_runner, tmp_path):
    values = ["$(touch injected)", "a b; touch injected", "`touch injected` > *", "'\"\\\n", "{seed}", "", "~", "é"]
    source = "import json, sys; json.dump(sys.argv[1:], open('arguments.json', 'w')); print('score=1')"
    with open_runner(source, ["{values}", "--name={values.1}"], {"values": values}) as runner:
        assert train_until_result(runner)[EndResult].state == "completed"
    assert json.loads((tmp_path / "arguments.json").read_text()) == [*values, f"--name={values[1]}"]
    assert not (tmp_path / "injected").exists()


def test_runner_reads_standard_error_and_invalid_utf8(open_runner):
    with open_runner(r"import os; os.write(2, b'\xff\xfe score=0.5 \xe2\x82')") as runner:
        results = train_until_result(runner)
    assert results[EpochResult].row == {"epoch": 1, "score": 0.5}
    assert results[OutputResult].text.startswith("\ufffd\ufffd score=0.5")


def test_runner_reads_line_that_rich_would_wrap(open_runner):
    with open_runner("import rich; rich.print('x' * 72, 'score: 0.5')") as runner:
        assert train_until_result(runner)[EndResult].state == "completed"


@pytest.mark.parametrize(
    ("source", "state", "error"),
    [
        ("print('score=1'); raise ValueError('bad width')", "failed", "code 1. Its last line: ValueError: bad width"),
        ("import os; os.kill(os.getpid(), 9)", "failed", "code 137"),
        ("input()", "failed", "EOFError"),
        ("", "failed", "It printed nothing."),
        ("print('score=nan')", "diverged", "score was never finite"),
    ],
)
def test_runner_describes_failure(open_runner, source, state, error):
    with open_runner(source) as runner:
        result = train_until_result(runner)[EndResult]
    assert result.state == state
    assert error in result.error


@pytest.mark.parametrize(("ending", "result_class"), [("", EndResult), ("time.sleep(600)", EpochResult)])
def test_runner_ends_process_tree_at_exit_and_at_close(open_runner, tmp_path, ending, result_class):
    with open_runner(f"{START_TREE}print('score=1')\n{ending}") as runner:
        train_until_result(runner, result_class)
    assert len(read_pids(tmp_path)) == TREE_SIZE
    assert not list_live_pids(read_pids(tmp_path))


@pytest.mark.parametrize("source", ["import time; time.sleep(600)", "while True: print('x' * 99, end='')"])
def test_runner_responds_by_deadline_without_reports(open_runner, source):
    with open_runner(source) as runner:
        for _ in range(3):
            assert runner.train_until(time.monotonic() + 0.2)


def test_runner_stores_output_directory_up_to_limit(open_runner, monkeypatch):
    source = "import os, sys; os.chdir(sys.argv[1]); os.mkdir('a'); open('a/b', 'w').write('text'); print('score=1')"
    with open_runner(source, ["{output_directory}"]) as runner:
        assert train_until_result(runner)[ProgressResult].checkpoint.files == {"output/a/b": b"text"}
    monkeypatch.setattr(command_runner, "MAX_OUTPUT_BYTES", 3)
    with open_runner(source, ["{output_directory}"]) as runner, pytest.raises(HarnessError, match="at most"):
        train_until_result(runner)
