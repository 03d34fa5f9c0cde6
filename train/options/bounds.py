"""Number types that carry their bounds, so that a field's annotation says which values it takes."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, get_args, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from mindling.errors import MindlingError

Count = Annotated[int, Field(ge=1, description="at least 1")]
CountOrZero = Annotated[int, Field(ge=0, description="0 or more")]
Length = Annotated[int, Field(ge=2, description="at least 2")]
Scale = Annotated[float, Field(ge=1, description="at least 1")]
Growth = Annotated[float, Field(gt=1, description="above 1")]
Positive = Annotated[float, Field(gt=0, description="above 0")]
NonNegative = Annotated[float, Field(ge=0, description="0 or more")]
Share = Annotated[float, Field(ge=0, le=1, description="from 0 to 1")]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1, description="from 0 to below 1")]
ShareAboveZero = Annotated[float, Field(gt=0, le=1, description="above 0 and at most 1")]
ProperShare = Annotated[float, Field(gt=0, lt=1, description="above 0 and below 1")]


@dataclass(frozen=True)
class Bounded:
    """Options that check their bounds when they are made."""

    def __post_init__(self) -> None:
        kind: type = type(self)
        for name, bounds in bounds_of(kind).items():
            try:
                _validator(bounds).validate_python(value := getattr(self, name))
            except ValidationError:
                raise MindlingError(f"--{name} must be {bounds.description}, not {value}.") from None


@cache
def bounds_of(kind: type) -> dict[str, FieldInfo]:
    found: dict[str, FieldInfo] = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        for choice in (hint, *get_args(hint)):  # `Count`, or `Count | None`.
            found.update((name, each) for each in getattr(choice, "__metadata__", ()) if isinstance(each, FieldInfo))
    return found


@cache
def _validator(bounds: FieldInfo) -> TypeAdapter[float | None]:
    return TypeAdapter(Annotated[float, bounds, Field(allow_inf_nan=False)] | None)
