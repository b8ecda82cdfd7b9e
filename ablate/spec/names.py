"""The `display_names` of a sweep file."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ablate.spec.schema import Section

_Names = dict[str, Annotated[str, Field(min_length=1)]]


class DisplayNames(Section):
    """What `ablate table` and `ablate plot` call arms, metrics and benchmarks. No id depends on them."""

    arms: _Names = {}
    metrics: _Names = {}
    benchmarks: _Names = {}

    @model_validator(mode="after")
    def _are_distinct(self) -> Self:
        for kind, names in self:
            first: dict[str, str] = {}
            for name, shown in names.items():
                if first.setdefault(shown, name) != name:
                    raise ValueError(
                        f"the {kind} {first[shown]} and {name} are both called {shown}; rename one"
                    )
        return self
