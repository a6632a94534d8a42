"""Commands whose options are generated from a pydantic model, which is imported on first use."""

from functools import cached_property
from importlib import import_module
from typing import Any, Literal, get_args, get_origin

import click

_METAVARS = {int: "N", float: "X", str: "NAME"}


class SchemaCommand(click.Command):
    """A command with one option per field of a model. Its callback receives `options`, an instance.

    Parameters
    ----------
    schema_name
        The name of the model class in `app.tasks.options`.
    """

    def __init__(self, *args: Any, schema_name: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._schema_name = schema_name

    @cached_property
    def _schema(self) -> Any:
        return getattr(import_module("app.tasks.options"), self._schema_name)

    @cached_property
    def _options(self) -> list[click.Parameter]:
        return [_make_option(name, field) for name, field in self._schema.model_fields.items()]

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*self._options, *super().get_params(ctx)]

    def invoke(self, ctx: click.Context) -> Any:
        from pydantic import ValidationError

        values = {name: ctx.params.pop(name) for name in self._schema.model_fields}
        # Omit the defaults, so that `model_fields_set` names the options that the user gave.
        values = {
            name: value
            for name, value in values.items()
            if ctx.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT
        }
        try:
            ctx.params["options"] = self._schema(**values)
        except ValidationError as error:
            problems = error.errors()
            option, value = to_option_name(str(problems[0]["loc"][0])), problems[0]["input"]
            causes = ", or ".join(dict.fromkeys(problem["msg"].lower() for problem in problems))
            raise click.UsageError(f"--{option} is {value!r}; {causes}", ctx) from error
        return super().invoke(ctx)


def to_option_name(field_name: str) -> str:
    """Return a field's name on the command line: "n_neighbors" becomes "neighbors"."""
    return field_name.removeprefix("n_").replace("_", "-")


def _make_option(name: str, field: Any) -> click.Option:
    flag, annotation = f"--{to_option_name(name)}", field.annotation
    attributes: dict[str, Any] = {"default": field.default, "show_default": bool(field.default)}
    if annotation is bool:
        attributes["is_flag"] = True
    elif bool in get_args(annotation):
        flag = f"{flag}/--no-{name}"
    elif get_origin(annotation) is list:
        attributes |= {"multiple": True, "metavar": "A,B,...", "callback": _split_on_commas}
    elif get_origin(annotation) is Literal:
        choices = {to_option_name(value): value for value in get_args(annotation)}
        attributes["type"] = click.Choice(list(choices))
        attributes["default"] = to_option_name(field.default)
        attributes["callback"] = lambda _context, _option, choice: choices[choice]
    elif get_origin(value_type := [*get_args(annotation), annotation][0]) is Literal:
        attributes["type"] = click.Choice(get_args(value_type))  # An optional choice.
    else:
        attributes |= {"type": str, "metavar": _METAVARS.get(value_type, "N")}
    return click.Option([flag, name], help=field.description, **attributes)


def _split_on_commas(
    _context: click.Context, _option: click.Parameter, values: tuple[str, ...]
) -> list[str]:
    """Split each value as a CSV row, so that a quoted item may contain a comma."""
    import csv

    return [cell for row in csv.reader(values, skipinitialspace=True) for cell in row]
