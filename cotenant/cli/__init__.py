"""The command line: one file a command. Each imports the heavy modules only when it runs."""

import sys

import typer

from cotenant.cli import calibrate, emulate, guard, inspect, replay, run, verify
from cotenant.errors import CotenantError

__all__: list[str] = []

_app = typer.Typer(
    help="Share one GPU between a 5G uplink with a slot deadline and an ML job.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_app.command()(run.run)
_app.command()(calibrate.calibrate)
_app.command()(emulate.emulate)
_app.command()(replay.replay)
_app.command()(inspect.inspect)
_app.command()(guard.guard)
_app.command()(verify.verify)


def main() -> None:
    try:
        _app(prog_name="cotenant")
    except CotenantError as error:
        print(f"cotenant: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(
            f"cotenant: {error.filename or 'a system call failed'}: {error.strerror or error}",
            file=sys.stderr,
        )
        sys.exit(1)
