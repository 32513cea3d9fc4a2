"""The file system at /var/lib/brood, and the mirror and encryption below it."""
