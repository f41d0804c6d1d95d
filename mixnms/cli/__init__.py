"""The command line. Each command imports what it needs when it runs, which keeps --help quick."""

import io
import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

import mixnms
from mixnms.cli import ablate, bench, compare, demo, dump, evaluate, export, fit, merge

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables truncate option names in 80 columns
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "compare": compare.compare,
    "dump": dump.dump,
    "merge": merge.run_merge,
    "eval": evaluate.run_eval,
    "ablate": ablate.ablate,
    "fit": fit.fit,
    "export": export.export,
    "bench": bench.run_bench,
}
for name, function in _COMMANDS.items():
    # By default, the list of commands would truncate each summary to one line.
    app.command(name, short_help=(function.__doc__ or "").partition("\n")[0])(function)


@app.callback(invoke_without_command=True)
def print_version(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Merge a detector's boxes by Gaussian mixture reduction, instead of NMS."""
    if version:
        typer.echo(f"mixnms {mixnms.__version__}")
        raise typer.Exit


def run_app() -> None:
    """Print an error in the user's input as one line. Any other error keeps its traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"mixnms: warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # File and class names may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="mixnms")
    except OSError as error:
        sys.exit(f"mixnms: {f'{error.filename}: {error.strerror}' if error.filename else error}")
    except ValueError as error:
        sys.exit(f"mixnms: {' '.join(str(error).split())}")
