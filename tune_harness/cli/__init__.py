"""The command line. Each command imports what it needs when it runs, so that the quick ones stay quick."""

import atexit
import gc
import io
import os
import sys

import typer

from tune_harness.cli import inspect_commands, report_commands, search_commands, steering_commands
from tune_harness.errors import HarnessError, InputError, is_command_line
from tune_harness.messages import get_logger

logger = get_logger(__name__)

app = typer.Typer(
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.callback(invoke_without_command=True)(search_commands.search)
app.command("resume")(search_commands.resume)
app.command("retrain")(search_commands.retrain)
app.command("enqueue")(steering_commands.enqueue)
app.command("stop")(steering_commands.stop)
app.command("status")(inspect_commands.show_status)
app.command("export")(inspect_commands.export)
app.command("evaluate")(inspect_commands.evaluate)
app.command("report")(report_commands.report)
app.command("compare")(report_commands.compare)
app.command("refine")(report_commands.refine)
app.command("spaces")(inspect_commands.list_spaces)


def main() -> None:
    # Importing torch and Ray makes a million lasting objects. Walking them would take a second, and another at exit.
    gc.set_threshold(100_000)
    is_command_line.set(True)
    atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the locale can't spell is no reason to fail. Standard error does this by itself.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tune-harness")
    except (HarnessError, OSError) as error:
        logger.error(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)


def _skip_last_collection() -> None:
    gc.freeze()
    sys.stderr.flush()
    # Extensions such as Triton's would now list what is uncollected as leaks, in pages below the command's result.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
