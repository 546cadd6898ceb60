"""Reports from a program's output. The tqdm bars are drawn by tqdm itself."""

import io
import json
import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from tune_harness.trial.metric_parser import MetricParser

SCORES = [0.5, 0.7, 0.7, 0.6, 0.9, 0.9]
EPOCHS = len(SCORES)


def parse_chunks(chunks, metric="val_acc", pattern=None, epochs=EPOCHS, sticky_names=()):
    parser = MetricParser(metric, pattern, epochs, sticky_names)
    reports = [report for chunk in chunks for report in parser.parse_output(chunk)]
    return reports + parser.parse_output("", is_last=True), parser.tail


def parse_scores(output, metric="val_acc", **options):
    return [report[metric] for report in parse_chunks([output], metric, **options)[0]]


def create_bar(stream, iterable=None, **options):
    """Return a bar that draws every update, as one does whose steps take longer than 0.1 seconds."""
    return tqdm(iterable, **{"file": stream, "mininterval": 0, "miniters": 1, "ncols": 120, **options})


def write_epoch_bar(stream, **options):
    bar = create_bar(stream, SCORES, **options)
    for score in bar:
        bar.set_postfix(val_acc=score)


def write_epoch_bar_named_epoch(stream):
    write_epoch_bar(stream, desc="Epoch", colour="green")


def write_erased_epoch_bar_and_summary(stream):
    write_epoch_bar(stream, leave=False)
    print("Final val_acc: 0.9", file=stream)


def write_epoch_bar_without_refresh(stream):
    bar = create_bar(stream, SCORES)
    for score in bar:
        bar.set_postfix(val_acc=score, refresh=False)


def write_epoch_bar_that_advances_first(stream):
    with create_bar(stream, total=EPOCHS) as bar:
        for score in SCORES:
            bar.update()
            bar.set_postfix(val_acc=score)


def write_epoch_bar_with_running_values(stream):
    bar = create_bar(stream, SCORES)
    for score in bar:
        for value in (0.1, 0.2, score):
            bar.set_postfix(val_acc=value)


def write_labeled_epoch_bar(stream):
    bar = create_bar(stream, SCORES)
    for epoch, score in enumerate(bar):
        bar.set_description(f"Epoch {epoch}")
        bar.set_postfix(val_acc=score)


def write_batch_bar(stream, score, batch_count=4, **options):
    bar = create_bar(stream, [*(0.01 * index for index in range(1, batch_count)), score], **options)
    for value in bar:
        bar.set_postfix(val_acc=value)


def write_batch_bars(stream):
    for score in SCORES:
        write_batch_bar(stream, score)


def write_labeled_bars_with_as_many_batches_as_epochs(stream):
    for epoch, score in enumerate(SCORES, 1):
        write_batch_bar(stream, score, EPOCHS, desc=f"Epoch {epoch}/{EPOCHS}")


def write_nested_bars(stream):
    for score in create_bar(stream, SCORES):
        write_batch_bar(stream, score, leave=False)


def write_nested_bars_with_outer_metric(stream):
    bar = create_bar(stream, SCORES)
    for score in bar:
        list(create_bar(stream, range(4), leave=False))
        bar.set_postfix(val_acc=score)


def write_prints_during_epoch_bar(stream):
    for epoch, score in enumerate(create_bar(stream, SCORES)):
        list(create_bar(stream, range(epoch % 2), leave=False))
        print(f"val_acc={score}", file=stream)


def write_tqdm_write_and_postfix(stream):
    bar = create_bar(stream, SCORES)
    for epoch, score in enumerate(bar):
        bar.set_postfix(val_acc=score)
        tqdm.write(f"epoch {epoch + 1}/{EPOCHS} val_acc={score}", file=stream)


def write_prints_after_batch_bars(stream):
    for epoch, score in enumerate(SCORES):
        write_batch_bar(stream, 0.3, desc=f"Epoch {epoch}", leave=epoch % 2 == 1)
        print(f"Epoch {epoch + 1}: val_acc={score}", file=stream)


def write_lightning_style(stream, batch_count=4):
    """Make the calls of Lightning's `TQDMProgressBar`: one bar is reset, and keeps the previous epoch's value."""
    with create_bar(stream, desc="Training") as bar:
        for epoch, score in enumerate(SCORES):
            bar.reset(batch_count)
            bar.set_description(f"Epoch {epoch}")
            for _ in range(batch_count):
                bar.update()
            list(create_bar(stream, range(2), desc="Validation DataLoader 0", leave=False))
            bar.set_postfix(v_num=0, val_acc=score)
        stream.write(f"`Trainer.fit` stopped: `max_epochs={EPOCHS}` reached.\n")


def write_lightning_style_with_as_many_batches_as_epochs(stream):
    write_lightning_style(stream, EPOCHS)


def write_keras_style(stream):
    for epoch, score in enumerate(SCORES, 1):
        stream.write(f"Epoch {epoch}/{EPOCHS}\n")
        for batch in range(1, EPOCHS + 1):
            stream.write("\b" * 40 + f"\r\x1b[1m{batch}/{EPOCHS}\x1b[0m \x1b[32m━━━━\x1b[0m 0s 2ms/step - acc: 0.3")
        stream.write(f" - val_acc: {score:.4f} - val_loss: 1.0000e-02\n")


def write_carriage_returns_with_labels(stream):
    for epoch, score in enumerate(SCORES):
        stream.write(f"\repoch {epoch} val_acc={score}")


def write_prints_over_batch_counter(stream):
    for score in SCORES:
        stream.write(f"batch 1/2\rbatch 2/2\rval_acc={score}\n")


def write_json_lines(stream):
    for epoch, score in enumerate(SCORES):
        print(json.dumps({"epoch": epoch, "best_val_acc": 1, "val_acc": score}), file=stream)


def write_windows_lines(stream):
    stream.writelines(f"val_acc: {score}\r\n" for score in SCORES)


def write_colored_lines(stream):
    stream.writelines(f"\x1b[1;32mval_acc\x1b[0m=\x1b[36m{score}\x1b[0m\n" for score in SCORES)


def write_lines_with_best_and_summary(stream):
    for score in SCORES:
        print(f"best_val_acc=0.99 top5/val_acc=1 val_acc={score} val_acc_top5=1", file=stream)
        print("New best val_acc: 0.99", file=stream)
    stream.write("Done. val_acc=0.9")


WRITERS = [
    write_epoch_bar,
    write_epoch_bar_named_epoch,
    write_erased_epoch_bar_and_summary,
    write_epoch_bar_without_refresh,
    write_epoch_bar_that_advances_first,
    write_epoch_bar_with_running_values,
    write_labeled_epoch_bar,
    write_batch_bars,
    write_labeled_bars_with_as_many_batches_as_epochs,
    write_nested_bars,
    write_nested_bars_with_outer_metric,
    write_prints_during_epoch_bar,
    write_tqdm_write_and_postfix,
    write_prints_after_batch_bars,
    write_lightning_style,
    write_lightning_style_with_as_many_batches_as_epochs,
    write_keras_style,
    write_carriage_returns_with_labels,
    write_prints_over_batch_counter,
    write_json_lines,
    write_windows_lines,
    write_colored_lines,
    write_lines_with_best_and_summary,
]


def capture_output(writer):
    stream = io.StringIO(newline="")
    writer(stream)
    return stream.getvalue()


@pytest.mark.parametrize("writer", WRITERS)
def test_parser_reports_each_epoch_once(writer):
    output = capture_output(writer)
    assert parse_scores(output) == SCORES
    assert parse_chunks(output) == parse_chunks([output])  # One character at a time.


FRAGMENTS = [
    "\r",
    "\n",
    "\r\n",
    "\x1b[A",
    "\x1b[0m",
    " ",
    "Epoch 1",
    "Epoch 2",
    "1/6 ",
    "2/6 ",
    "3/4 ",
    "val_acc=",
    "1",
]


@given(st.one_of(st.sampled_from(WRITERS), st.lists(st.sampled_from([*FRAGMENTS, "val_acc=0.5 "]))), st.data())
def test_parser_result_is_independent_of_chunk_boundaries(source, data):
    output = capture_output(source) if callable(source) else "".join(source)
    # The length of a bar depends on its rate, so the offsets are drawn as fractions.
    offsets = sorted(int(fraction * len(output)) for fraction in data.draw(st.lists(st.floats(0, 1), min_size=3)))
    chunks = [output[start:end] for start, end in pairwise([0, *offsets, len(output)])]
    assert parse_chunks(chunks) == parse_chunks([output])


@pytest.mark.slow
def test_parser_reads_real_lightning_bar(capsys):
    lightning = pytest.importorskip("lightning")
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight**2

        def validation_step(self, batch):
            self.log("val_acc", SCORES[self.current_epoch], prog_bar=True, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    bar = lightning.pytorch.callbacks.TQDMProgressBar()
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=EPOCHS, logger=False, enable_checkpointing=False, callbacks=[bar]
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(4)), torch.utils.data.DataLoader(range(2)))
    assert parse_scores(capsys.readouterr().out) == SCORES


def test_parser_reads_epoch_bar_that_skips_positions():
    stream = io.StringIO()
    bar = create_bar(stream, [0.1, 0.2, 0.3], mininterval=3600)
    for score in bar:
        bar.set_postfix(val_acc=score)
    assert parse_scores(stream.getvalue(), epochs=3) == [0.1, 0.2, 0.3]


def test_parser_reports_epoch_of_bar_before_next_redraw():
    stream = io.StringIO()
    with create_bar(stream, total=EPOCHS) as bar:
        bar.set_postfix(val_acc=0.5)
        bar.update()
        assert MetricParser("val_acc", None, EPOCHS).parse_output(stream.getvalue()) == [{"val_acc": 0.5}]


def test_parser_reads_bars_after_initial_score():
    assert parse_scores("val_acc=0.1\n" + capture_output(write_batch_bars), epochs=EPOCHS + 1) == [0.1, *SCORES]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("val_acc = -1.5e-3, next", [-0.0015]),
        ("{'val_acc': tensor(0.25, device='cuda:0')}", [0.25]),
        ("val_acc: np.float64(.5)", [0.5]),
        ("val_acc: 91.5%", [91.5]),
        ("val_acc=nan", [None]),
        ('{"val_acc": -Infinity}', [None]),
        ("Best val_acc: 0.5", [0.5]),
        ("best val_acc=0.9, val_acc=0.5", [0.5]),
        ("val_acc=info", []),
        ("best_val_acc=0.5", []),
    ],
)
def test_parser_reads_number_formats(line, expected):
    assert parse_scores(line) == expected


def test_parser_records_other_numbers_and_constraint_metrics():
    reports, _ = parse_chunks(["size=12 ignored=1\nepoch=7 trial=3 loss: 0.25 val_acc=0.5\n"], sticky_names=["size"])
    assert reports == [{"size": 12, "loss": 0.25, "val_acc": 0.5}]


def test_parser_uses_metric_pattern():
    output = "val_acc=0.1\nAccuracy: 45/50 (90%)\nAccuracy: 0/0 (unknown%)\nAccuracy: 46/50 (92%)\n"
    assert parse_scores(output, pattern=r"Accuracy: \S+ \((\w+)%\)") == [90, 92]


@pytest.mark.parametrize("unit", ["1", "a", "[00:01<", "epoch ", "val_acc ", " "])
def test_parser_bounds_cost_of_endless_line(unit):
    chunk = unit * (2**16 // len(unit))
    start_time = time.process_time()
    reports, tail = parse_chunks(["\r", *[chunk] * 8, "\n", chunk, " val_acc=0.5\n"])
    assert [report["val_acc"] for report in reports] == [0.5]
    assert len(tail) <= 1001
    assert time.process_time() - start_time < 2


def test_tail_has_last_lines_and_last_redraw():
    _, tail = parse_chunks([f"line {index}\n" for index in range(100)] + ["\r1/3\r\x1b[1m2/3\x1b[0m"])
    assert tail.splitlines() == [*(f"line {index}" for index in range(61, 100)), "2/3"]
