"""The base class of response models, pagination and CSV responses."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Final
from urllib.parse import quote

from fastapi import Depends, Query, Request, Response
from pydantic import BaseModel, Field

from smogcast.domain.named_model import NamedModel
from smogcast.domain.spreadsheet import escape_formula

MAX_PAGE_SIZE: Final = 500
WITH_CSV: Final[dict[int | str, Any]] = {200: {"content": {"text/csv": {}}}}
"""The `responses` argument of a route that accepts `format=csv`."""


class ResponseModel(NamedModel):
    """The base class of the API's own schemas."""


class Page[T](ResponseModel, schema_name="Page"):
    items: list[T]
    total: int
    next: str | None = Field(description="The URL of the next page. Null on the last page.")

    def replace_items[U](self, items: Iterable[U]) -> Page[U]:
        return Page(items=list(items), total=self.total, next=self.next)


@dataclass
class Pagination:
    request: Request
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 100
    offset: Annotated[int, Query(ge=0, le=2**31)] = 0

    def __post_init__(self) -> None:
        self._url = self.request.url

    def pin_parameters(self, parameters: dict[str, str]) -> None:
        """Add `parameters` to the next page's URL, so that time-dependent defaults stay fixed."""
        self._url = self._url.include_query_params(**parameters)

    def create_page[T](self, page_items: list[T], total: int) -> Page[T]:
        url = self._url.include_query_params(offset=self.offset + self.limit)
        next_url = f"{url.path}?{url.query}" if self.offset + self.limit < total else None
        return Page(items=page_items, total=total, next=next_url)

    def paginate_items[T](self, items: list[T]) -> Page[T]:
        return self.create_page(items[self.offset : self.offset + self.limit], len(items))


PaginationDep = Annotated[Pagination, Depends()]


def create_json_response(model: BaseModel) -> Response:
    return Response(model.model_dump_json(), media_type="application/json")


def create_csv_response(
    file_stem: str, columns: Sequence[str], rows: Iterable[Any], page: Page[Any] | None = None
) -> Response:
    """Return `rows` as an attachment, with the total and next URL of `page` in the headers."""
    body = io.StringIO()
    # Without quotes, a spreadsheet that splits on semicolons would find a formula in `a;=1+1`.
    writer = csv.writer(body, quoting=csv.QUOTE_NONNUMERIC)
    body.write(",".join(columns) + "\r\n")
    for row in rows:
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row)
    filename = f"smogcast-{quote(file_stem, safe='')}.csv"
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{filename}"}
    if page:
        headers["X-Total-Count"] = str(page.total)
        if page.next:
            headers["Link"] = f'<{page.next}>; rel="next"'
    return Response(body.getvalue(), headers=headers, media_type="text/csv")
