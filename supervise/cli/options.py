"""The run options as click flags, for every command that takes them."""

from collections.abc import Callable
from typing import Any

import click

from supervise.config import OPTIONS


def run_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Pass each option as text or None, by field name; `config.load_options` reads them."""
    for option in reversed(OPTIONS):
        flag = click.option(
            f"--{option.name}",
            metavar=option.metavar,
            is_flag=not option.metavar or None,
            help=option.help_with_default,
        )
        function = flag(function)
    return click.option("--config", metavar="FILE", help="A YAML file of these options.")(function)
