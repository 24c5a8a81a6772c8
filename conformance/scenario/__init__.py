"""Scenarios: their notation, the protocol's model, the player, the shrinker and the generators.

A *real* rank is a process of the port, and a *scripted* peer is a socket of the suite. A *scripted
world* has one real rank among scripted peers. In any other world, every rank is real.
"""
