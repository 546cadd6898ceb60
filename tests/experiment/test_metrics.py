from tune_harness.experiment.metrics import list_epoch_metrics


def test_list_epoch_metrics_gives_modes_and_interval_names():
    metrics = list_epoch_metrics({"accuracy": "max", "accuracy/omniglot": "max"})
    assert [(metric.name, metric.mode, metric.interval_name) for metric in metrics] == [
        ("val_accuracy", "max", "val_accuracy_ci95"),
        ("val_accuracy/omniglot", "max", "val_accuracy_ci95/omniglot"),
        ("train_loss", "min", "train_loss_ci95"),
    ]
