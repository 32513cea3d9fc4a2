"""Rolls an update through a fleet. `__main__` reads the flake, makes a plan, and carries it out."""
