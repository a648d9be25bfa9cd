"""The options that ``run`` and ``exec`` take for a command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from cotenant.errors import InputError

if TYPE_CHECKING:
    from cotenant.tenants.guest import GuestOptions

_LOAD_SECONDS = 30.0

LoadOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The command serves completions here: drive it, measure it, then stop it."),
]
LoadSecondsOption = Annotated[float | None, typer.Option(help="How long --load measures. [default: 30]")]
PatternOption = Annotated[
    str | None, typer.Option(metavar="REGEX", help="Its group is the throughput, in the command's output.")
]


def read_options(
    arguments: list[str] | None, load: str | None, load_seconds: float | None, pattern: str | None, *, is_quiet: bool
) -> GuestOptions | None:
    from cotenant.cli.setup import require_range
    from cotenant.tenants.command import check_program, compile_pattern
    from cotenant.tenants.guest import GuestOptions
    from cotenant.tenants.load import check_url

    if load_seconds is not None and load is None:
        raise InputError("--load-seconds needs --load")
    if load is not None and pattern is not None:
        raise InputError("give only one of --load and --throughput-pattern")
    if arguments is None:
        if load is not None or pattern is not None:
            raise InputError(f"{'--throughput-pattern' if load is None else '--load'} needs a command after --")
        return None
    check_program(arguments)
    require_range("--load-seconds", load_seconds, 0.001, 86_400)
    if load is not None:
        check_url(load)
    compiled = None if pattern is None else compile_pattern(pattern)
    return GuestOptions(arguments, compiled, load, load_seconds or _LOAD_SECONDS, is_quiet)
