"""The base of every group of settings."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Frozen and closed to unknown keys. A field's docstring is its line of help."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    def __hash__(self) -> int:
        """pydantic's own cannot hash a field that holds a table."""
        return hash(self.model_dump_json())

    def changed(self, *names: str) -> list[str]:
        """Those of these fields that are not at their default."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]
