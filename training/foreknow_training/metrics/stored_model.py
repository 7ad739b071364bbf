"""The base class of the results that are stored in report.json, study.json and probe headers."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

# Field metadata that leaves the key out of the JSON, instead of writing null.
OMIT_IF_NONE = Field(exclude_if=lambda value: value is None)

RowCount = Annotated[int, Field(alias="rows")]
SubjectCount = Annotated[int, Field(alias="subjects")]


class StoredModel(BaseModel, frozen=True, extra="forbid", validate_by_name=True):
    """An immutable result whose JSON is a file format.

    A field's stored key is its alias or, without one, its name. Keys are written in field order, and the fields of the
    last base class come first. A field that was never set is not written, which distinguishes absent from null.
    """

    @classmethod
    def from_json(cls, stored_value: Any) -> Self:
        """Validate a parsed JSON object. Unknown keys are ignored, because another version may have written them."""
        return cls.model_validate(stored_value, extra="ignore")

    def to_json(self) -> dict[str, Any]:
        """Convert to a JSON object with the stored keys."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    def replace_fields(self, **fields: Any) -> Self:
        """Return a copy with `fields` set. Unlike `model_copy`, this validates their names and types."""
        current_fields = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate(current_fields | fields)
