"""Where things are. modules/appliance names some of these paths too."""

from pathlib import Path

BOOT = Path("/boot")
SETTINGS_NAME = "brood-settings.txt"
# What the system's flake declares.
FACTS = Path("/etc/brood/appliance.json")
# On the root partition, and only root's.
STATE = Path("/var/lib/brood-appliance")
RUNTIME = Path("/run/brood-appliance")
SYSTEMD_RUNTIME = Path("/run/systemd")
DATA = Path("/var/lib/brood")
BACKUP_STAMPS = Path("/var/lib/brood-backup")
