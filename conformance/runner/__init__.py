"""Runs the cases and turns their outcomes into results.

`planning` makes a Plan. `execution` runs the plan in a pytest `session`, where `collection` makes
each case an item. Running a case gives a `trial`: its outcome and evidence. The `controller`
passes every trial to the `judge`, which explains the failures. Cases that may wait for long run
in the `background` process instead, and their items only collect the trials.
"""
