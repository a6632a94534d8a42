"""Parameter types and validation for the files that commands read and write."""

from pathlib import Path

import click

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def validate_output_path(output_path: Path, *input_paths: Path) -> None:
    """Check `output_path` before any work starts.

    Raises
    ------
    click.UsageError
        If its directory does not exist, or if it is one of `input_paths` or lies inside one.
    """
    if not output_path.parent.is_dir():
        raise click.UsageError(
            f"the directory {str(output_path.parent)!r} does not exist; create it first"
        )
    for input_path in input_paths:
        is_same_file = output_path.exists() and output_path.samefile(input_path)
        if is_same_file or output_path.resolve().is_relative_to(input_path.resolve()):
            raise click.UsageError(
                f"the output {str(output_path)!r} would overwrite or lie inside the input "
                f"{str(input_path)!r}; choose another name"
            )
