"""Defines `RankFailure`, the public exception of `run_ranks`."""


class RankFailure(Exception):  # noqa: N818
    """A rank raised, exited, died or hung. The message is the whole report.

    `rank` is the rank that the report leads with. `error` is a copy of the exception that it
    raised, or None if it raised none or the exception could not be copied.
    """

    # Tracebacks and pickles then use the public name.
    __module__ = "conformance.testing"

    def __init__(self, report: str, rank: int, error: BaseException | None = None) -> None:
        super().__init__(report, rank, error)
        self.rank = rank
        self.error = error

    def __str__(self) -> str:
        return str(self.args[0])
