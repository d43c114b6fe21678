"""The command line. Each command calls the Python function of the same name and prints its result."""

import sys

from typer import Typer

from arcray import cli_data, cli_doctor, cli_index, cli_models, cli_report, cli_search, cli_training, cli_tune, cli_web
from arcray.core.errors import ArcrayError, UserError
from arcray.core.system import check_system

app = Typer(
    help="Train and run instance-level image retrieval on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (cli_training, cli_tune, cli_search, cli_index, cli_models, cli_report, cli_web, cli_doctor):
    app.add_typer(group.app)
app.add_typer(cli_data.app, name="data")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        check_system()
        app(prog_name="arcray")
    except (ArcrayError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
