"""The `isomap` command. Subcommands import their dependencies lazily, so that help is fast."""

import gc

import click

from app.cli.convert import convert
from app.cli.embed import embed
from app.cli.fit import diagnose, fit, refit, sweep
from app.cli.serve import serve
from converter.errors import IsomapError


class _CommandGroup(click.Group):
    """Prints an expected error as one line instead of a traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (IsomapError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_CommandGroup, commands=[serve, convert, embed, fit, refit, diagnose, sweep])
@click.version_option(package_name="isomap-service")
def main() -> None:
    """Convert, serve, run and fit Isomap models."""
    gc.set_threshold(10_000)  # At the default, garbage collection takes 5% of the import time.
