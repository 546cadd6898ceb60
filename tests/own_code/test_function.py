import io
import os
import random
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.own_code.function_search import FunctionSearch, preserve_worker_settings, write_objective
from tune_harness import InputError
from tune_harness.experiment.checkpoints import WEIGHTS_FILE
from tune_harness.experiment.events import EpochEnded, FilesUsed
from tune_harness.usercode.read_filter import MAX_FILES_PER_SUFFIX

LOOP = """
    import random
    import numpy as np
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset, random_split

    inputs = torch.linspace(-1, 1, 96).view(24, 4)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())

    def train(trial):
        {before}
        train_set, _ = random_split(dataset, [16, 8])
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), trial.params["lr"], momentum=0.5)
        {after}
        if state:
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        for epoch in range({start}, trial.epochs):
            with open("epochs.log", "a") as log:
                print(epoch + 1, file=log)
            for x, y in DataLoader(train_set, 8, shuffle=True, num_workers={worker_count}):
                loss = (model(x) - y + random.random() / 9 + np.random.rand() / 9).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            checkpoint = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), epoch=epoch + 1)
            trial.report(dict(loss=loss), checkpoint if {is_saved} else None)
        print("last loss", loss)
"""
LOAD = "state = trial.load_checkpoint()"


@pytest.fixture(autouse=True)
def _preserve_worker_settings(tmp_path):
    with preserve_worker_settings(tmp_path):
        yield


def write_loop(before="", after=LOAD, start="trial.start_epoch", is_saved="True", worker_count=0):
    source = LOOP.format(before=before, after=after, start=start, is_saved=is_saved, worker_count=worker_count)
    return write_objective(source)


def compute_losses_without_harness(search, index=0):
    """Call the function as a plain program would."""
    losses = []
    config = search.space.get_config(search.trials[index].params)
    trial = SimpleNamespace(params=config.params, epochs=config.epochs, start_epoch=0, load_checkpoint=lambda: None)
    trial.report = lambda metrics, checkpoint: losses.append(metrics["loss"].item())
    train = runpy.run_path("train.py")["train"]
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(config.seed)
    train(trial)
    return losses


def read_trained_epochs():
    return list(map(int, Path("epochs.log").read_text().split()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"before": LOAD, "after": ""},
        {"start": 'state["epoch"] if state else 0'},
        {"after": "state = trial.load_checkpoint() if trial.start_epoch else None"},
    ],
    ids=["load-after-setup", "load-before-setup", "own-epoch-counter", "conditional-load"],
)
def test_resume_gives_the_numbers_of_a_plain_call(layout):
    search = FunctionSearch(write_loop(**layout), epochs=4, seed=3).run(fault_epochs=[1, 3, 4])
    assert read_trained_epochs() == [1, 2, 3, 4]
    assert search.list_states() == ["completed"]
    assert search.list_values() == compute_losses_without_harness(search)


@pytest.mark.slow
def test_paused_trials_give_the_numbers_of_a_plain_call():
    search = FunctionSearch(write_loop(), epochs=4, trials=6, stop="auto").run()
    paused_ids = {event.trial for event in search.list_events(EpochEnded) if event.state == "pending"}
    assert any(trial.id in paused_ids and trial.state == "completed" for trial in search.trials)
    assert len(read_trained_epochs()) == sum(len(trial.history) for trial in search.trials)
    for index, trial in enumerate(search.trials):
        assert search.list_values(index=index) == compute_losses_without_harness(search, index)[: len(trial.history)]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"is_saved": "False"}, {"after": "state = None", "start": "0"}])
def test_function_that_cannot_resume_is_never_paused(layout):
    search = FunctionSearch(write_loop(**layout), epochs=4, trials=8, stop="auto").run()
    assert all(event.state != "pending" for event in search.list_events(EpochEnded))
    assert set(search.list_states()) == {"completed", "pruned"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "restart_epoch"),
    [({"is_saved": "False"}, 1), ({"after": "state = None", "start": "0"}, 1), ({"is_saved": "epoch % 2"}, 3)],
    ids=["no-checkpoints", "never-loaded", "sparse-checkpoints"],
)
def test_restart_doubles_no_row(layout, restart_epoch):
    search = FunctionSearch(write_loop(**layout), epochs=5).run(fault_epochs=[3])
    assert read_trained_epochs()[-(6 - restart_epoch) :] == list(range(restart_epoch, 6))
    assert read_trained_epochs().count(1) == (2 if restart_epoch == 1 else 1)
    assert search.list_values("epoch") == [1, 2, 3, 4, 5]
    assert search.list_values() == compute_losses_without_harness(search)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_data_loader_workers_can_use_a_class_of_the_module():
    objective = write_objective("""
        import torch

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return torch.rand(()) * index

        def train(trial):
            trial.load_checkpoint()
            for _ in range(trial.start_epoch, trial.epochs):
                trial.report(sum(torch.utils.data.DataLoader(Noise(), shuffle=True, num_workers=1)), {})
    """)
    losses = FunctionSearch(objective, epochs=2).run().list_values()
    assert len(set(losses)) == 2
    assert FunctionSearch(objective, epochs=2).run(fault_epochs=[1]).list_values() == losses


@pytest.mark.slow
def test_checkpoint_holds_the_weights_at_the_report():
    def train(trial):
        weight = torch.zeros(1)
        for _ in range(trial.epochs):
            trial.report(1, {"model": {"weight": weight}})
            weight += 1

    search = FunctionSearch(train, epochs=2).run()
    files = [search.journal.read_checkpoint(event.checkpoint) for event in search.list_events(EpochEnded)]
    assert [torch.load(io.BytesIO(file[WEIGHTS_FILE]))["weight"].item() for file in files] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, {"loss": 0}),
        (np.array([0.5]), {"loss": 0.5}),
        (torch.tensor(0.25, requires_grad=True), {"loss": 0.25}),
        ({"loss": np.float32(2), "other": float("inf"), "epoch": 7}, {"loss": 2, "other": None}),
    ],
)
def test_return_value_is_the_only_epoch(value, expected):
    search = FunctionSearch(lambda trial: value).run()
    assert search.list_states() == ["completed"]
    (row,) = search.trials[0].history
    assert {name: row[name] for name in row if name != "elapsed"} == {"epoch": 1, **expected}


@pytest.mark.slow
@pytest.mark.parametrize("fault_epochs", [(), (1, 2)])
def test_trial_without_a_finite_score_diverges(fault_epochs):
    def train(trial):
        trial.load_checkpoint()
        for _ in range(trial.start_epoch, trial.epochs):
            trial.report(float("nan"), {})

    assert FunctionSearch(train, epochs=2).run(fault_epochs).list_states() == ["diverged"]


@pytest.mark.slow
def test_function_from_python_gets_its_params_and_seed():
    offset = 10

    def train(trial):
        draw = torch.rand(()).item()
        return {"loss": trial.params["lr"] + offset, "seed": trial.seed, "id": int(trial.id), "draw": draw}

    search = FunctionSearch(train, trials=2, seed=5).run()
    for index, trial in enumerate(search.trials):
        (row,) = trial.history
        assert row["loss"] == search.space.get_config(trial.params).params["lr"] + 10
        assert (row["seed"], row["id"]) == (5, index)
        assert row["draw"] == torch.rand((), generator=torch.Generator().manual_seed(5)).item()


@pytest.mark.slow
def test_module_state_and_process_settings_are_fresh_for_each_trial():
    objective = write_objective("""
        import os
        import torch
        calls = []
        weight = torch.zeros(1)

        def train(trial):
            calls.append(trial.id)
            weight.add_(1)
            metrics = dict(loss=len(calls), weight=weight, size=torch.ones(1).itemsize, grad=torch.is_grad_enabled())
            torch.set_default_dtype(torch.float64)
            torch.set_grad_enabled(False)
            os.chdir("nested")
            return metrics
    """)
    Path("nested").mkdir()
    search = FunctionSearch(objective, trials=3).run()
    for name, expected in {"loss": 1, "weight": 1, "size": 4, "grad": 1}.items():
        assert [search.list_values(name, index) for index in range(3)] == [[expected]] * 3


@pytest.mark.slow
def test_unchanged_module_level_dataset_is_loaded_once():
    np.save("data.npy", np.ones((8, 2), np.float32))
    objective = write_objective("""
        import os
        import numpy as np
        import torch
        from torch.utils.data import DataLoader, Dataset

        class Samples(Dataset):
            def __init__(self):
                os.environ["LOAD_COUNT"] = str(int(os.environ["LOAD_COUNT"]) + 1)
                self.rows = torch.from_numpy(np.load("data.npy"))

            def __len__(self):
                return len(self.rows)

            def __getitem__(self, index):
                return self.rows[index]

        class Net(torch.nn.Linear):
            pass

        loader = DataLoader(Samples(), 4, shuffle=True)

        def train(trial):
            model = Net(2, 1)
            trial.report(sum(model(batch).sum() for batch in loader), {"model": model.state_dict()})
    """)
    os.environ["LOAD_COUNT"] = "0"
    search = FunctionSearch(objective, trials=4)
    os.environ["LOAD_COUNT"] = "0"
    assert search.run().list_states() == ["completed"] * 4
    assert os.environ["LOAD_COUNT"] == "1"


def test_finally_runs_for_each_trial_and_trailing_code_for_completed_ones():
    def train(trial):
        try:
            for _ in range(trial.epochs):
                try:  # noqa: SIM105
                    trial.report(int(trial.id))
                except Exception:
                    pass
            Path(f"trailing-{trial.id}").touch()
        finally:
            Path(f"finally-{trial.id}").touch()

    search = FunctionSearch(train, epochs=4, trials=2, stop="asha").run()
    assert search.list_states() == ["completed", "pruned"]
    assert sorted(path.name for path in Path().glob("*-000?")) == ["finally-0000", "finally-0001", "trailing-0000"]


def test_report_ends_an_endless_loop_after_the_last_epoch():
    def train(trial):
        while True:
            trial.report(1)

    search = FunctionSearch(train, epochs=3).run()
    assert (search.list_states(), search.list_values()) == (["completed"], [1, 1, 1])


def test_exception_fails_only_its_trial():
    objective = write_objective("def train(trial):\n    return 1 / int(trial.id)")
    search = FunctionSearch(objective, trials=2).run()
    assert search.list_states() == ["failed", "completed"]
    assert re.fullmatch(r"ZeroDivisionError: division by zero \(.*train.py, line 2\)", search.trials[0].error)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def train(): pass", r"must take one argument, the trial, but its parameters are \(\)"),
        ("def train(config, data): pass", r"its parameters are \(config, data\)"),
        ("def train(trial): yield 1", "without yield or async"),
        ("train = 3", "must be a function, but is a int"),
        ("def trian(trial): pass", "has nothing named 'train'.*trian"),
        ("import missing_module", "importing '.*train.py:train' failed: ModuleNotFoundError"),
    ],
)
def test_invalid_function_is_refused_before_any_trial(source, message):
    with pytest.raises(InputError, match=message):
        FunctionSearch(write_objective(source))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "epochs", "message"),
    [
        ("pass", 1, "never reported it. It called no trial.report"),
        ("trial.report({'los': 1}, {})", 4, "search.metric is 'loss', but .* It reported los."),
        ("trial.report({'other': 1}); return 2", 4, "Its return value is ignored"),
        ("trial.report({'loss': [1, 2]})", 1, "'loss' must be one number, but the function reported a list"),
        ("trial.report(1); trial.report(2)", 1, "reported twice, but epochs is 1"),
        ("trial.report(1, {'hook': lambda: 0})", 4, "The checkpoint cannot be stored .*lambda"),
        ("trial.report(1, 'model.pt')", 4, "checkpoint must be a dict.* but is a str"),
    ],
)
def test_invalid_report_fails_once(statement, epochs, message):
    objective = write_objective(f"def train(trial):\n    trial.load_checkpoint()\n    {statement}")
    search = FunctionSearch(objective, epochs, trials=9, stop="auto").run()
    assert search.list_states() == ["failed"]
    assert re.search(message, search.controller.fatal_error)


@pytest.mark.parametrize("name", ["train.py", "helper.py", "settings.txt"])
def test_edit_changes_the_fingerprint(name):
    Path("helper.py").write_text("SCALE = 1\n")
    Path("settings.txt").write_text("1\n")
    objective = write_objective("import helper\nTEXT = open('settings.txt').read()\ndef train(trial): pass\n")
    original = FunctionSearch(objective).workload.fingerprints
    assert FunctionSearch(objective).workload.fingerprints == original
    Path(name).write_text(Path(name).read_text() + "EDITED = True\n")
    assert FunctionSearch(objective).workload.fingerprints != original


@pytest.mark.slow
def test_journal_records_settings_but_few_samples_and_no_outputs():
    for index in range(200):
        Path(f"{index}.jpg").write_bytes(b"%d" % index)
    Path("settings.json").write_text("1")

    def train(trial):
        total = sum(int(Path(f"{index}.jpg").read_bytes()) for index in range(200))
        torch.save(trial.id, "last.pt")
        os.utime("last.pt", (2**32, 2**32))  # The file system's clock can lag behind the launch by milliseconds.
        torch.load("last.pt")
        return total + int(Path("settings.json").read_text())

    search = FunctionSearch(train, trials=2).run()
    assert search.list_values(index=1) == [19901]
    (event,) = search.list_events(FilesUsed)
    assert event.digests.keys() == {"settings.json", *(f"{index}.jpg" for index in range(MAX_FILES_PER_SUFFIX))}
    search.workload.verify_files(event.digests)
    Path("settings.json").write_text("2")
    with pytest.raises(InputError, match=r"settings\.json has changed"):
        search.workload.verify_files(event.digests)


@pytest.mark.slow
def test_file_from_the_launch_is_redirected_after_its_suffix_is_excluded():
    for index in range(20):
        Path(f"{index}.txt").write_text("1")
    objective = write_objective("""
        from pathlib import Path
        FIRST = Path("19.txt").read_text()

        def train(trial):
            return sum(int(Path(f"{index}.txt").read_text()) for index in range(20))
    """)
    search = FunctionSearch(objective)
    Path("19.txt").write_text("100")
    assert search.run().list_values() == [20]
