"""The public API for users' own tests. See docs/testing.md.

Four kinds of process take part in a test:

- The *caller* runs the test or calls `run_ranks`. The test may have patched anything in it.
- The *keeper* is the caller's child. It starts and watches the others, out of reach of any patch.
- A *rank* runs the test's body.
- A *survey* process imports the caller's modules, to show what they hold when nothing is patched.

One test takes this path through the modules:

1. `pytest_tcpreduce` loads `plugin`, whose hooks have `marker` replace the test's body with a call
   of `launch`. `run_ranks`, in `run`, calls `launch` directly.
2. The caller finds what the test's set-up has done. `baseline` has new modules surveyed (`survey`),
   and `changes` compares each module with its survey, in the form that `shapes` gives to both.
   `patches` chooses what to repeat in a rank, with help from `mocks`, `assignments` and
   `leftover_caches`. `settings` and `seeds` read the state that no module's attributes show.
3. `parcel` pickles the call, the patches and the settings (`pickling`). `surroundings` holds what a
   rank needs before it can unpickle them: the environment, and the way to import the user's modules
   (`imports`, `import_set_up`).
4. `keeper_client` sends both to the `keeper` (`messages`), which forks the ranks and watches each
   through a `rank_process`.
5. Each `rank` joins the world, repeats the set-up, calls the function, and reports a value or an
   exception (`error_outcome`). A rank that crashes or hangs leaves a stack dump (`stacks`).
6. Back in the caller, `verdict` returns the values, skips the test, or raises the `RankFailure` of
   `failure`. `rank_coverage` adds the lines that the ranks ran to the caller's coverage.

`startup` and `preferences` hold the caller's first state and pytest's options, and `internals` has
what this package needs of pytest's and Hypothesis's private parts.

`world` and `checkers` are a separate feature: the `world` fixture of the same page.
"""

# `seeds` and `startup` record the process's state on import, so they must be imported early.
from conformance.testing import seeds, startup  # noqa: F401
from conformance.testing.failure import RankFailure
from conformance.testing.run import run_ranks

__all__ = ["RankFailure", "run_ranks"]
