"""The base of every group of settings."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer


class Section(BaseModel):
    """Frozen and closed to unknown keys. A field's docstring is its line of help."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    def __hash__(self) -> int:
        """pydantic's own cannot hash a field that holds a table."""
        return hash(self.model_dump_json())

    def changed(self, *names: str) -> list[str]:
        """Those of these fields that are not at their default."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]


class Following(Section):
    """Some of its settings depend on more than their defaults, so giving one its default value is a choice too."""

    follows: ClassVar[tuple[str, ...]]

    def chose(self, name: str) -> bool:
        return name in self.model_fields_set

    @model_serializer(mode="wrap")
    def _only_if_chosen(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Or settings that are saved and read again would have chosen them."""
        return {name: value for name, value in dump(self).items() if name not in self.follows or self.chose(name)}
