"""Reads the samples of one file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from smogcast.domain.errors import InputFileError
from smogcast.domain.variables import POLLUTANTS
from smogcast.producers.reader import advice, layouts
from smogcast.producers.reader.column_guessing import list_likely_names
from smogcast.producers.reader.file_discovery import JSON_SUFFIXES, InputFile
from smogcast.producers.reader.formats import FileFormat
from smogcast.producers.reader.import_report import ImportReport, format_truncated_list
from smogcast.producers.reader.option_checks import list_effective_keys
from smogcast.producers.reader.parsers import BINARY_SUFFIXES, DecodingError, parse_tables
from smogcast.producers.reader.raw_table import Row
from smogcast.producers.reader.remedies import (
    AmbiguousFormatError,
    format_assignment,
    format_flags,
)
from smogcast.producers.reader.row_validation import TimeColumnError
from smogcast.producers.reader.sample_extraction import extract_samples, has_station_ids
from smogcast.producers.reader.samples import Samples

NO_HEADER: Final = "found no header row with a time column and a variable such as PM2.5"
Batch = tuple[Samples, ImportReport]


@dataclass
class FileContents:
    batches: list[Batch] = field(default_factory=list)
    """One per table."""
    station_ids: dict[str, None] = field(default_factory=dict)
    """The ids that the file itself states."""
    heads: list[list[Row]] = field(default_factory=list)
    """The first rows, for each sheet or delimiter that was tried."""
    lacks_pollutant: bool = False
    """Whether it has rows of a format that requires a pollutant, but names none."""


@dataclass(frozen=True)
class FileReader:
    spec: str | None
    """The value of `--format`, from which `formats` were parsed."""
    formats: Sequence[FileFormat]
    timezone: str | None
    station: str | None
    report: ImportReport
    """Receives what concerns a whole file. Each batch has its own report."""

    def read_file(self, file: InputFile) -> FileContents:
        """Raises InputFileError, whose advice extends `spec`."""
        contents = FileContents()
        try:
            self._read_tables(file, contents)
        except TimeColumnError as error:
            explanation = advice.explain_columns(contents.heads, file.name, self.spec)
            raise InputFileError(f"{error}.\n  {explanation}") from None
        except DecodingError as error:
            options = advice.list_encoding_options(file, self.spec)
            message = AmbiguousFormatError(str(error), *options).format_message(self.spec)
            raise InputFileError(message) from None
        except AmbiguousFormatError as error:
            raise InputFileError(error.format_message(self.spec)) from None
        if not contents.batches and file.is_explicit:
            explanation = advice.explain_columns(contents.heads, file.name, self.spec)
            raise InputFileError(f"{NO_HEADER}.\n  {explanation}")
        if not contents.batches:
            self.report.warn(f"skipped {file.name}: {NO_HEADER}")
        self._check_pollutants(file, contents)
        return contents

    def describe_missing_pollutant(self, file_name: str, heads: list[list[Row]]) -> str:
        explanation = advice.explain_columns(heads, file_name, self.spec)
        remedy = (
            f"To read only its weather, specify {format_flags(self.spec, 'pollutants=optional')}"
        )
        return f"found no pollutant.\n  {explanation}\n  {remedy}"

    def _read_tables(self, file: InputFile, contents: FileContents) -> None:
        def find_header(rows: list[Row]) -> int | None:
            contents.heads.append(rows)
            return layouts.find_header_index(rows, self.formats)

        if file.suffix not in BINARY_SUFFIXES:
            self.report.used_keys |= (
                {"encoding"} if file.suffix in JSON_SUFFIXES else {"encoding", "header"}
            )
        for table in parse_tables(file, self.formats, find_header):
            for section, layout in layouts.iterate_sections(table, self.formats):
                if layout is None:
                    self.report.ignored_names.update(filter(None, section.column_names))
                    continue
                mapping, report = layout.mapping, ImportReport(self.spec)
                samples = extract_samples(section, mapping, self.timezone, self.station, report)
                self.report.used_keys |= list_effective_keys(section, layout)
                self.report.matched_names |= report.matched_names
                contents.batches.append((samples, report))
                if has_station_ids(section, mapping):
                    contents.station_ids |= dict.fromkeys(samples.station_ids)
                if mapping.format.pollutants == "optional":
                    self.report.used_keys.add("pollutants")
                elif len(section):
                    contents.lacks_pollutant = True

    def _check_pollutants(self, file: InputFile, contents: FileContents) -> None:
        """Fail or warn if PM2.5 was not read, though an ignored name probably denotes it."""
        reports = [report for _, report in contents.batches]
        quantities = {quantity for report in reports for quantity in report.matched_names.values()}
        contents.lacks_pollutant &= quantities.isdisjoint(POLLUTANTS)
        names = {name: None for report in reports for name in report.unmatched_names}
        if "pm25" in quantities or not (likely := list_likely_names(names)):
            return
        if contents.lacks_pollutant and file.is_explicit:
            raise InputFileError(self.describe_missing_pollutant(file.name, contents.heads))
        options = (format_assignment("variables.pm25", name) for name in likely[:3])
        problem = f"found no PM2.5, but ignored {format_truncated_list(likely)}"
        self.report.warn(f"{problem}; to read one as PM2.5", *options)
