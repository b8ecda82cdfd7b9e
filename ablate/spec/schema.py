"""What every config section shares: strict keys, one-line errors, and each field's part in ids."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ablate.spec.errors import SecretInConfig, UserError, suggest


class Role(enum.Enum):
    """Marks a field, as in `Annotated[str, Role.DATA]`. An unmarked field enters ids by its value."""

    DATA = "data"  # a file of rows or a hub data set; enters by content
    FILE = "file"  # any file or folder; enters by content
    CODE = "code"  # a Python file or import path; enters by its source and local imports
    MODEL = "model"  # a folder, by content, or a hub name, by revision
    COMMAND = "command"  # a command line; enters with the scripts that it names
    UNHASHED = "unhashed"  # has no part in any id
    SCORING = "scoring"  # decides rewards and metrics, but not the warm start
    EVAL_ONLY = "eval_only"  # decides evaluations, but not training
    TRAIN_ONLY = "train_only"  # the reverse


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Number = Annotated[float, BeforeValidator(_no_boolean)]
Whole = Annotated[int, BeforeValidator(_no_boolean), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_no_boolean), Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]


class Section(BaseModel):
    """A config section. A released default never changes: ids leave out fields that hold theirs."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_by_name=True,
        serialize_by_alias=True,
        protected_namespaces=(),
    )

    def ignores(self, name: str) -> bool:
        """Return whether other settings make this field unused. Then it is in no id, and needs no file."""
        return False


def roles(section: BaseModel, name: str) -> set[Role]:
    if isinstance(section, Section) and section.ignores(name):
        return {Role.UNHASHED}
    field = type(section).model_fields.get(name)
    return {mark for mark in field.metadata if isinstance(mark, Role)} if field else set()


ModelT = TypeVar("ModelT", bound=BaseModel)


def validate(schema: type[ModelT], values: Mapping[str, Any], prefix: str = "") -> ModelT:
    """Build `schema` from `values`, or name the first bad key, spelled with `prefix` before it."""
    try:
        return schema.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = prefix + ".".join(str(part) for part in error["loc"])
    if error["type"] == "extra_forbidden":
        siblings = _field_names(schema, error["loc"][:-1])
        raise UserError(f"unknown key {key}; {suggest(str(error['loc'][-1]), siblings)}")
    if error["type"] == "missing":
        raise UserError(f"{key} is required; set it")
    reason = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if isinstance(error["input"], dict) or isinstance(error.get("ctx", {}).get("error"), SecretInConfig):
        raise UserError(f"{key.rstrip('.')}: {reason}" if key else reason)
    raise UserError(f"{key}={error['input']}: {reason.partition(', unable to')[0]}")


def _field_names(schema: type[BaseModel], path: tuple[int | str, ...]) -> list[str]:
    for part in path:
        if field := schema.model_fields.get(str(part)):
            schema = next(_sections_in(field.annotation), schema)
    return [field.alias or name for name, field in schema.model_fields.items()]


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in getattr(annotation, "__args__", ()):
        yield from _sections_in(argument)


def expected_type(schema: type[BaseModel], keys: Sequence[str]) -> type | None:
    """Return the type of the setting under `keys`, or of its items. None if it takes several types."""
    kinds: set[Any] = {schema}
    for key in keys:
        below = [get_args(kind)[1] for kind in kinds if get_origin(kind) is dict]
        sections = (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel))
        below += [section.model_fields[key].annotation for section in sections if key in section.model_fields]
        kinds = {kind for annotation in below for kind in _alternatives(annotation)}
    return kinds.pop() if len(kinds) == 1 else None


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from map(type, arguments)
    elif origin in (Annotated, list, Union, UnionType):
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _alternatives(argument)
    elif annotation is not NoneType:
        yield annotation


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings under dotted keys, as overrides spell them."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
