"""A model whose name in JSON schemas does not depend on its Python identifier."""

from pydantic import BaseModel


class NamedModel(BaseModel):
    """A subclass declares its public schema name with the class keyword `schema_name`."""

    def __init_subclass__(cls, schema_name: str | None = None) -> None:
        # Pydantic derives the key in `$defs` and `components.schemas` from these attributes only.
        if schema_name:
            cls.__name__ = cls.__qualname__ = schema_name
        super().__init_subclass__()
