"""The `tensorquay` command."""

import importlib
import io
import sys
from typing import Any

import click

from tensorquay.cli.output import printable
from tensorquay_fs.errors import OpError

# Each command is the function of its name in a module, imported only when it is asked for.
_COMMANDS = {
    "inspect": "checkpoints",
    "verify": "checkpoints",
    "diff": "conversions",
    "strip": "conversions",
    "convert": "conversions",
    "run": "running",
    "ls": "files",
    "cat": "files",
    "cp": "files",
    "rm": "files",
    "doctor": "diagnosis",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects.
        except KeyboardInterrupt:
            click.echo("tensorquay: interrupted", err=True)
            sys.exit(130)
        except (OpError, OSError, MemoryError) as error:
            reason = " ".join(str(error).splitlines()) or type(error).__name__
            click.echo(f"tensorquay: {printable(reason)}", err=True)
            sys.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tensorquay")
def main() -> None:
    """Work with checkpoints, SavedModels and files, on disk or at any URL."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may be in a script that it cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
