"""The public API for users' own tests. See docs/testing.md."""

# These two note the state of the process, which they must do early.
from conformance.testing import seeds, startup  # noqa: F401
from conformance.testing.failure import RankFailure
from conformance.testing.run import run_ranks

__all__ = ["RankFailure", "run_ranks"]
