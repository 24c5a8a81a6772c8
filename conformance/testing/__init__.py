"""The public API for users' own tests. See docs/testing.md."""

from conformance.testing.failure import RankFailure
from conformance.testing.run import run_ranks

__all__ = ["RankFailure", "run_ranks"]
