"""The base class of all settings. The docstring under each setting describes it in the manual."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
)

type Seed = Annotated[int, Field(ge=0, lt=2**31)]
type Alpha = Annotated[float, Field(gt=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )


def find_section(annotation: Any) -> tuple[type[Section] | None, bool]:
    """Return the section that a setting holds, and whether it is a mapping of names to sections."""
    candidates = (annotation, *get_args(annotation))
    sections = (item for item in candidates if isinstance(item, type) and issubclass(item, Section))
    return next(sections, None), get_origin(annotation) is dict


def flatten_settings(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested mappings with its dotted key."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
