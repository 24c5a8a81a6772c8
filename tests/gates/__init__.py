"""Long runs that each have a tox environment. A plain `pytest` leaves them out."""
