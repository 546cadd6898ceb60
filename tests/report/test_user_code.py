"""Reports on trials of a user's own code, which have no learning rate, no `val_` metric and no data summary."""

import pytest

from tune_harness import Experiment
from tune_harness.experiment import events, journal
from tune_harness.experiment.reader import write_manifest
from tune_harness.experiment.storage import LocalStorage
from tune_harness.space import Space


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [1, {"int": [3, 6]}])
@pytest.mark.parametrize("kind", [{"objective": "package.module:train"}, {"command": ["train", "{x}", "{epochs}"]}])
def test_report_and_refine_accept_user_code(tmp_path, kind, epochs):
    search = {"metric": "reward", "mode": "max"}
    space = Space.load({**kind, "epochs": epochs, "params": {"x": {"uniform": [0, 1]}}, "search": search})
    stored = []
    for index in range(16):
        trial = f"{index:04d}"
        params = space.sample_params(lambda domain: domain.from_quantile(index / 15))  # noqa: B023
        stored += [events.TrialCreated(trial=trial, params=params), events.TrialStarted(trial=trial)]
        for epoch in range(1, space.get_epoch_count(params) + 1):
            row = {"epoch": epoch, "reward": -abs(index - 6.0)}
            stored.append(events.EpochEnded(trial=trial, state="running", row=row))
        stored.append(events.TrialEnded(trial=trial, state="diverged" if index == 15 else "completed"))
    write_manifest(LocalStorage(tmp_path), {"name": "own", "space": space.to_json_dict(), "data": {}, **search})
    (tmp_path / "journal.jsonl").write_bytes(journal.encode_events(map(events.serialize_event, stored)))

    experiment = Experiment.open(tmp_path)
    assert experiment.analysis()["best"]["scores"] == {"val": {"metric": "reward", "value": 0, "interval": None}}
    experiment.report()
    page = (tmp_path / "report.html").read_text()
    assert "Score against params.x" in page
    assert "Learning rate schedule" not in page
    refined = Space.load(experiment.refine(tmp_path / "next.yaml")).domains["params.x"]
    assert 0 < refined.low < refined.guess == 0.4 < refined.high < 1
