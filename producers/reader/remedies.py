"""Formats the `--format` arguments that errors and warnings advise."""

import re
import shlex

from smogcast.domain.errors import InputFileError


class AmbiguousFormatError(InputFileError):
    """The file becomes readable with one of `options`, each a `KEY=VALUE` for `--format`."""

    def __init__(self, problem: str, *options: str) -> None:
        super().__init__(problem)
        self.problem, self.options = problem, options

    def __str__(self) -> str:
        return self.format_message(None)

    def format_message(self, spec: str | None) -> str:
        return f"{self.problem}; specify {format_flags(spec, *self.options)}"


def extend_spec(spec: str | None, option: str) -> str:
    return ",".join(filter(None, [spec, option]))


def format_flags(spec: str | None, *options: str) -> str:
    """Return a shell-quoted flag per option. Each keeps `spec`, because the flag cannot repeat."""
    values = (extend_spec(spec, option) for option in options)
    quoted = (v if re.fullmatch(r"[\w.,:=/+°-]+", v) else shlex.quote(v) for v in values)
    return " or ".join(f"--format {value}" for value in quoted)


def format_assignment(key: str, *names: str) -> str:
    """Return `key=names` for `--format`, without the punctuation that its syntax reserves."""
    return f"{key}=" + " + ".join(re.sub(r"[=+*:\s]", " ", name[:200]).strip() for name in names)
