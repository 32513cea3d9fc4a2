"""Putting the appliance on a disk."""
