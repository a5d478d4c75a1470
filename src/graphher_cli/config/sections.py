"""The base classes of the typed settings, and the short errors that they give."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeGuard, get_args, get_origin

import pydantic

from graphher_cli.errors import UsageError, suggest


class Section(pydantic.BaseModel):
    """A part of the config. Unknown keys and numbers that are not finite are refused."""

    model_config = pydantic.ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    filled_by_options: ClassVar[bool] = False  # Its keys depend on the group's option, whose file sets them.

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _no_stray_boolean(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        """Refuses `true` for a number, which Pydantic would read as 1."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("this key is no switch; to turn it off, use null or 0")
        return value

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """The keys that have defaults, nested as in YAML. Hydra composes every config on top of these."""
        values = {}
        for name, field in cls.model_fields.items():
            if is_section(field.annotation):
                values[name] = {} if field.annotation.filled_by_options else field.annotation.defaults()
            elif not field.is_required():
                values[name] = field.default
        return values

    @classmethod
    def checked(cls, values: dict[str, Any], prefix: str = "") -> Self:
        """The section that `values` describe. A `UsageError` names each bad key, with `prefix` before it."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise _usage_error(cls, error.errors(), prefix) from None

    @classmethod
    def checked_keys(cls, values: dict[str, Any]) -> None:
        """Refuses only unknown keys, so that it can check a config that is not complete yet."""
        try:
            cls.model_validate(values)
        except pydantic.ValidationError as error:
            if unknown := [problem for problem in error.errors() if problem["type"] == "extra_forbidden"]:
                raise _usage_error(cls, unknown) from None


class OpenSection(Section):
    """A section whose other keys go to a constructor, and are checked against its signature there."""

    model_config = pydantic.ConfigDict(extra="allow")
    filled_by_options = True

    def options(self, *leave_out: str) -> dict[str, Any]:
        """The constructor's arguments. A key that is null is left out, so that the constructor's default applies."""
        values = self.model_dump(exclude={"name", *leave_out})
        return {key: value for key, value in values.items() if value is not None}


def is_section(annotation: Any) -> TypeGuard[type[Section]]:
    """Whether a key with this annotation holds a section."""
    return type(annotation) is type(Section) and issubclass(annotation, Section)


def _usage_error(root: type[Section], problems: list[Any], prefix: str = "") -> UsageError:
    """One line for each of the first few bad keys. Pydantic reports a union's key once for each member."""
    lines: dict[str, str] = {}
    for problem in problems:
        section, names = _locate(root, problem["loc"])
        key = prefix + ".".join(names)
        if problem["type"] == "extra_forbidden":
            lines[key] = f"Unknown key '{key}'. {suggest(names[-1], section.model_fields)}"
        elif problem["type"] == "missing":
            lines.setdefault(key, f"The config has no '{key}'. Set it.")
        else:
            message = "Input should hold keys and values" if problem["type"] == "model_type" else problem["msg"]
            lines.setdefault(key, f"{key}={problem['input']!r}: {message}.")
    return UsageError("\n".join(list(lines.values())[:4]))


def _locate(section: type[Section], location: Sequence[Any]) -> tuple[type[Section], list[str]]:
    """The innermost section on a problem's location, and the names on the way to the key in it.

    The rest of the location holds list indices and the names of union members, which mean nothing to a user.
    """
    name, *rest = location
    annotation = getattr(section.model_fields.get(name), "annotation", None)
    if len(rest) > 1 and get_origin(annotation) is list and is_section(get_args(annotation)[0]):
        name = f"{name}.{rest.pop(0)}"  # An entry of a list is named by its index.
    for member in get_args(annotation) or (annotation,):
        if rest and is_section(member):
            inner, names = _locate(member, rest)
            return inner, [name, *names]
    return section, [str(name)]
