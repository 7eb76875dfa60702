"""The API's bind address and access tokens."""

import re
from typing import Annotated, Final, Self

from pydantic import AfterValidator, BaseModel, Field, SecretStr, model_validator

DEFAULT_PORT: Final = 8725


def _validate_token(token: SecretStr) -> SecretStr:
    text = token.get_secret_value().strip()  # A secret file often ends in a newline.
    if not re.fullmatch(r"[!-~]{16,}", text):
        raise ValueError("must be 16 or more ASCII characters, without spaces")
    return SecretStr(text)


Token = Annotated[SecretStr, AfterValidator(_validate_token)]


class WebSettings(BaseModel, use_attribute_docstrings=True):
    host: str = Field("127.0.0.1", min_length=1)
    """Address to listen on. Any address but loopback requires `token` or `read_token`."""
    port: int | None = Field(None, ge=0, le=65_535)
    """Port to listen on; 0 selects a free one. Defaults to 8725, or to a free one if it is busy."""
    token: Token | None = None
    """Access token of 16 or more ASCII characters, such as the output of `openssl rand -hex 16`."""
    read_token: Token | None = None
    """A second token that permits only reads. If it is the only token, nobody can write."""

    @model_validator(mode="after")
    def _validate_tokens(self) -> Self:
        if self.token and self.token == self.read_token:
            raise ValueError("read_token must differ from token, which permits writes")
        return self

    @property
    def has_token(self) -> bool:
        return bool(self.token or self.read_token)
