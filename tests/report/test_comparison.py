import json
import math
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import tune_harness as th
from tests.report.comparison_rates import measure_rate, write_flat_search, write_random_search
from tests.report.journals import DATA_SUMMARY, FUNCTION, USER_SPACE, TrialSpec, write_trials
from tune_harness.cli import app
from tune_harness.data import open_images
from tune_harness.space.data import DataSpec

MARKUP = '</td><script>window.ran = 1</script><img src="x.png">[bold]{{ 7 * 7 }}\x1b[2J'
SINGLE_CONFIG = {"data": "digits", "epochs": 1}


def write_result(path, score, values=SINGLE_CONFIG, metric="val_accuracy", **manifest):
    rows = [] if score is None else [{metric: score}]
    write_trials(path, values, [TrialSpec({}, rows)], metric=metric, **manifest)
    return path


def get_kinds(paths):
    return [experiment["result"]["kind"] for experiment in th.compare(paths)["experiments"]]


@pytest.mark.parametrize(("score", "expected"), [(0.893, "within_noise"), (0.89, "exceeds_noise")])
def test_compare_matches_two_proportion_z_test(tmp_path, score, expected):
    worse, best = th.compare([write_result(tmp_path / "a", score), write_result(tmp_path / "b", 0.9)])["experiments"]
    assert (worse["result"]["kind"], best["result"]["kind"]) == (expected, "best")
    assert worse["result"]["reference"] == 1
    assert worse["result"]["difference"] == pytest.approx(0.9 - score)
    standard_error = math.sqrt((score * (1 - score) + 0.9 * 0.1) / 10_000)
    assert worse["result"]["threshold"] == pytest.approx(1.96 * standard_error, rel=0.01)


def test_compare_raises_threshold_with_experiment_count(tmp_path):
    paths = [write_result(tmp_path / str(index), score) for index, score in enumerate([0.9, 0.89, 0.895, 0.895])]
    assert get_kinds(paths[:2])[1] == "exceeds_noise"
    assert get_kinds(paths)[1] == "within_noise"


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_flat_search, write_random_search])
def test_compare_rarely_separates_equal_searches(tmp_path, write):
    assert measure_rate(tmp_path / "equal", write, 24) <= 0.05
    assert measure_rate(tmp_path / "unequal", write, 8, gap=0.3) > 0.8


def test_compare_gives_no_result_without_evidence(tmp_path):
    with_val = {"data": {"source": "digits", "train_on_val": True}, "search": {"metric": "train_loss"}}
    paths = [
        write_result(tmp_path / "accuracy", 0.9),
        write_result(tmp_path / "minimized", 0.1, mode="min"),
        write_result(tmp_path / "empty", None),
        write_result(tmp_path / "retrained", 0.1, with_val, "train_loss", mode="min"),
        write_result(tmp_path / "high loss", 9.0, metric="val_loss", mode="min"),
        write_result(tmp_path / "low loss", 0.1, metric="val_loss", mode="min"),
    ]
    assert get_kinds(paths) == ["other_metric", "other_metric", "no_score", "no_score", "no_noise_estimate", "best"]


RECORDED = {"fingerprints": {"data": "a"}, "split_digests": {"val": "v", "test": "t"}}


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        ({"fingerprints": {"data": "a"}, "format": 1}, ("same", "same")),
        ({"fingerprints": {"data": "b"}, "format": 1}, ("unknown", "unknown")),
        ({"fingerprints": {"data": "b"}, "data": DATA_SUMMARY | {"val": 5}}, ("different", "unknown")),
        (RECORDED | {"fingerprints": {"data": "b"}}, ("same", "same")),
        ({"fingerprints": {"data": "b"}, "split_digests": {"val": "w", "test": "t"}}, ("different", "same")),
        ({"values": FUNCTION | {"search": USER_SPACE["search"]}}, ("unknown", "unknown")),
    ],
)
def test_compare_tells_shared_splits(tmp_path, manifest, expected):
    paths = [write_result(tmp_path / "a", 0.9, **RECORDED), write_result(tmp_path / "b", 0.5, **manifest)]
    document = th.compare(paths)
    assert document["splits"] == [{"experiments": [0, 1], "val": expected[0], "test": expected[1]}]
    assert document["experiments"][1]["result"]["text"].endswith(").") == (expected[0] == "same")


@pytest.mark.slow
def test_split_digests_depend_only_on_held_out_samples(tmp_path, cache):
    paths = []
    for index, settings in enumerate([{}, {"size": 16}, {"limit": 200}, {"val": 0.3}]):
        data = open_images(DataSpec(source="digits", **settings), cache)
        manifest = {"fingerprints": {"data": data.fingerprint}, "split_digests": data.split_digests}
        paths.append(write_result(tmp_path / str(index), 0.9, **manifest))
    assert [pair["val"] for pair in th.compare(paths)["splits"][:3]] == ["same", "same", "different"]


def test_compare_lists_only_differing_keys(tmp_path):
    lr = {"loguniform": [0.01, 0.1]}
    write_trials(tmp_path / "a", SINGLE_CONFIG | {"lr": lr, "description": "a"}, [], fingerprints={"model": "old"})
    write_trials(tmp_path / "b", SINGLE_CONFIG | {"lr": 0.5, "seed": 7}, [], fingerprints={"model": "new"})
    manifest = json.loads((tmp_path / "a/experiment.json").read_text())
    del manifest["space"]["seed"], manifest["space"]["label_smoothing"]
    (tmp_path / "a/experiment.json").write_text(json.dumps(manifest))
    differences = th.compare([tmp_path / "a", tmp_path / "b"])["differences"]
    assert differences == {"lr": [lr, 0.5], "seed": [0, 7], "model fingerprint": ["old", "new"]}


def test_compare_rejects_invalid_arguments(tmp_path):
    paths = [write_result(tmp_path / name, 0.9) for name in "ab"]
    (page := tmp_path / "page.html").write_text("mine")
    for invalid, message in (
        (str(paths[0]), "at least 2 experiments, and got 1"),
        ([paths[0], paths[1] / "../a"], "distinct"),
        ([paths[0], tmp_path], "is not an experiment"),
        (paths, "force=True"),
    ):
        with pytest.raises(th.InputError, match=message):
            th.compare(invalid, to=page)
    assert page.read_text() == "mine"


@pytest.fixture
def markup_paths(tmp_path):
    values = SINGLE_CONFIG | {"model": {"args": {"text": MARKUP}}}
    return [str(write_result(tmp_path / "<i>a", 0.5, values)), str(write_result(tmp_path / "b", 0.9))]


def test_compare_command_prints_text_and_json(markup_paths):
    output = CliRunner().invoke(app, ["compare", *markup_paths]).stdout
    assert "#1  Behind #2 by 0.4000, which exceeds the noise" in output
    assert "0.9000 (95%: 0.8940 to 0.9057)" in output
    assert "[bold]" in output
    assert "\x1b" not in output
    document = json.loads(CliRunner().invoke(app, ["compare", *markup_paths, "--json"]).stdout)
    assert [experiment["best"]["score"] for experiment in document["experiments"]] == [0.5, 0.9]


@pytest.mark.slow
def test_comparison_page_renders_offline_without_torch(browser, markup_paths, tmp_path):
    page = tmp_path / "page.html"
    program = (
        "import sys, tune_harness as th; th.compare(sys.argv[2:], to=sys.argv[1]);"
        "print({'ray', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program, page, *markup_paths], text=True) == "set()\n"
    browser.open(page, 360)
    assert [sent["request"]["url"] for sent in browser.get_events("Network.requestWillBeSent")] == [page.as_uri()]
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    assert browser.evaluate("[document.scripts.length, document.images.length]") == [0, 0]
    assert MARKUP.partition("\x1b")[0] in browser.evaluate("document.querySelector('#differences').textContent")
    legend = browser.evaluate("[...document.querySelectorAll('.key')].map(key => key.textContent)")
    assert legend == [f"#1 {markup_paths[0]}", f"#2 {markup_paths[1]}"]
