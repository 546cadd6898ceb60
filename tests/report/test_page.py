import io
import json
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

from tests.report.searches import SPACE, run_simulated_search, write_search
from tests.report.synthetic_objectives import make_diverging_objective
from tune_harness import Experiment, InputError
from tune_harness.report.checkpoints import summarize_checkpoints
from tune_harness.report.writing import write_report
from tune_harness.training import checkpoint

MARKUP = '</td></title><script>window.ran = 1</script><img src="x.png">& é 猫 {{ 7 * 7 }} $\\x{$'
TWO_RATES = SPACE | {"lr": [SPACE["lr"]] * 2, "clip_norm": {"choice": [None, 1]}}


def serialize(value):
    content = io.BytesIO()
    torch.save(value, content)
    return content.getvalue()


def make_weights(epoch):
    return torch.randn(64, 64, generator=torch.Generator().manual_seed(epoch)) * epoch


@pytest.fixture
def snapshot(tmp_path):
    norms = json.dumps([{"weights": {"head.weight": 1.0}, "gradients": {"head.weight": 0.0}}] * 12)
    files = {
        epoch: {
            checkpoint.WEIGHTS_FILE: serialize({"head.weight": make_weights(epoch), MARKUP: torch.zeros(2, 2)}),
            checkpoint.STATE_FILE: serialize({"norms": norms}),
            "confusion.json": b"[[0, 0, 5], [0, 1, 2], [1, 1, 7]]",
        }
        for epoch in range(6, 13)
    }
    search = {"classes": [MARKUP, "b"], "errors": [MARKUP], "files": files}
    return write_search(tmp_path / "search", make_diverging_objective(0.2), TWO_RATES, **search)


def get_column(browser, index):
    return browser.evaluate(
        f"[...document.querySelector('tbody').rows].map(row => row.cells[{index}].textContent.trim())"
    )


def get_errors(browser):
    return browser.get_events("Log.entryAdded") + browser.get_events("Runtime.exceptionThrown")


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_page_renders_offline_in_browser(browser, snapshot, tmp_path, width):
    Experiment(snapshot).report(page := tmp_path / "page.html")
    browser.open(page, width)
    assert not get_errors(browser)
    assert [sent["request"]["url"] for sent in browser.get_events("Network.requestWillBeSent")] == [page.as_uri()]
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert snapshot.state.get_best_trial().id in browser.evaluate("document.querySelector('#answer h2').textContent")
    assert set(browser.evaluate("[...document.querySelectorAll('figure h3')].map(title => title.textContent)")) >= {
        *("Best score against time", "Learning curves", "Learning rate schedule", "Trials on workers", "Importance"),
        *("Score against lr.0", "Rate of body against rate of head", "Parallel coordinates", "Confusion matrix"),
        *("Weight norms", "Gradient norms", "head.weight", MARKUP),
    }
    assert MARKUP in get_column(browser, 10)
    assert browser.evaluate("[document.scripts.length, document.images.length, 'ran' in window]") == [1, 0, False]
    for reverse in (False, True):
        browser.evaluate("document.querySelectorAll('th button')[6].click()")
        rates = list(map(float, get_column(browser, 6)))
        assert len(rates) == 24
        assert rates == sorted(rates, reverse=reverse)


@pytest.mark.slow
def test_page_stays_small_with_2000_trials(browser, tmp_path):
    Experiment(write_search(tmp_path / "search", space=TWO_RATES, trials=2000)).report(page := tmp_path / "page.html")
    assert page.stat().st_size < 2e6
    browser.open(page, 1280)
    assert not get_errors(browser)
    assert len(set(get_column(browser, 0))) == 2000


@pytest.mark.slow
@pytest.mark.parametrize(
    "search",
    [
        {"objective": lambda config: None},
        {"space": {"data": "digits", "epochs": 1}},
        {"objective": lambda config: 1.0, "curve": lambda epoch: 1, "noise": 0},
        {"metric": "val_loss", "confirm": [0.7, 0.9, 0.8]},
        {"space": SPACE | {"optimizer": {"choice": ["adam", {"name": "sgd", "momentum": {"uniform": [0, 0.9]}}]}}},
    ],
    ids=["all diverged", "one epoch", "all perfect", "confirmed", "nested"],
)
def test_report_accepts_journal_prefix(search, tmp_path):
    write_search(tmp_path, trials=14, **search)
    journal = tmp_path / "journal.jsonl"
    lines = journal.read_bytes().splitlines(keepends=True)
    for length in {0, 1, 2, 5, *np.linspace(0, len(lines), 6, dtype=int)}:
        journal.write_bytes(b"".join(lines[:length]))
        experiment = Experiment.open(tmp_path)
        analysis = json.loads(json.dumps(experiment.analysis(), allow_nan=False))
        experiment.report()
        heading = (
            f"trial {experiment.best.trial}, epoch {analysis['best']['epoch']}" if experiment.best else "No result"
        )
        assert f"{heading}</h2>" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_histograms_match_saved_weights(snapshot, tmp_path):
    histograms = summarize_checkpoints(snapshot, snapshot.state.get_best_trial()).histograms["head.weight"]
    for epoch, histogram in histograms.items():
        counts = torch.histc(make_weights(epoch).double(), len(histogram.fractions))
        assert histogram.fractions == pytest.approx(counts.numpy() / 64**2)
    assert list(histograms) == list(range(6, 13))
    Experiment(snapshot).report(tmp_path / "page.html", histograms="*")
    assert [Image.open(path).size for path in (tmp_path / "page-histograms").iterdir()] == [(800, 500)] * 2
    with pytest.raises(InputError, match=r"Did you mean 'head\.weight'"):
        Experiment(snapshot).report(histograms="haed.weight")


@pytest.mark.slow
def test_page_names_corrupt_checkpoint(snapshot, tmp_path):
    next((tmp_path / "search").glob(f"trials/*/checkpoint_000005/{checkpoint.WEIGHTS_FILE}")).write_bytes(b"torn")
    Experiment(snapshot).report(page := tmp_path / "page.html")
    assert "so epoch 6 is not shown" in page.read_text()


@pytest.mark.slow
def test_report_replaces_only_previous_report_without_force(snapshot, tmp_path):
    (page := tmp_path / "page.html").write_text("mine")
    with pytest.raises(InputError, match="force=True"):
        Experiment(snapshot).report(page)
    Experiment(snapshot).report(page, force=True)
    assert Experiment(snapshot).report(page) == str(page)


@pytest.mark.slow
def test_charts_have_tooltips_and_dark_colors(browser, snapshot, tmp_path):
    Experiment(snapshot).report(page := tmp_path / "page.html")
    browser.open(page, 1280)
    tooltips = browser.evaluate("[...document.querySelectorAll('svg g > title')].map(title => title.textContent)")
    assert f"{MARKUP} as b: 2" in tooltips
    for trial in snapshot.state.rank_trials():
        assert f"{trial.id} {trial.state} {trial.best['val_accuracy']:.4f}" in tooltips
    label = "[...document.querySelectorAll('svg text')].find(text => text.textContent == 'epoch')"
    for scheme, expected in (("dark", "rgb(230, 233, 238)"), ("light", "rgb(28, 36, 48)")):
        browser.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        assert browser.evaluate(f"getComputedStyle({label}).fill") == expected


def test_page_ignores_and_restores_matplotlib_settings(tmp_path):
    space = {"data": "digits", "epochs": 1, "model": {"args": {"text": {"grid": ["$a_$", "<b>\uffff"]}}}}
    snapshot = write_search(tmp_path, space=space, trials=2)
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        expected = dict(matplotlib.rcParams)
        Experiment(snapshot).report()
        assert dict(matplotlib.rcParams) == expected
    page = (tmp_path / "report.html").read_text()
    assert ">$a_$</text>" in page
    assert ">&lt;b&gt; </text>" in page


def test_page_omits_sections_without_data(tmp_path):
    snapshot = run_simulated_search(tmp_path, lambda config, epoch: 0.5, {"data": "digits", "epochs": 1}, trials=1)
    del snapshot.manifest["data"]
    write_report(snapshot)
    page = (tmp_path / "report.html").read_text()
    assert "Best score against time" in page
    for heading in ("Learning curves", "Learning rate schedule", "The settings", "Inside the best trial", "interval"):
        assert heading not in page


@pytest.mark.slow
def test_analysis_imports_neither_matplotlib_nor_torch(snapshot):
    program = (
        "import sys, tune_harness as th; th.Experiment.open(sys.argv[1]).analysis();"
        "print({'matplotlib', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program, snapshot.storage.location], text=True) == "set()\n"
