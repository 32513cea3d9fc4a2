"""The installer, from its boot to the reboot."""

import time
from contextlib import ExitStack
from pathlib import Path

from .. import disks, places
from ..api import certificates
from ..disks import Disk
from ..settings import secrets, sources, text
from ..settings.merged import Settings
from ..system import Refusal, mounted, run
from . import choice, writing
from .choice import Target
from .dialogue import Dialogue, ask_for_target
from .writing import Materials

# The initrd puts a netboot's settings file here.
NETBOOT_SETUP = Path("/run/brood-installer")
PATIENCE_SECONDS = 30


def main(image: Path, layout: Path, stick_guid: str) -> None:
    dialogue = Dialogue()
    dialogue.say()
    dialogue.say("This is brood's installer.")
    stick = next((it for it in disks.scan() if is_stick(it, stick_guid) and it.partition(1)), None)
    with ExitStack() as mounts:
        setup = NETBOOT_SETUP
        if stick and not NETBOOT_SETUP.exists():
            setup = mounts.enter_context(mounted(stick.partitions[0].path, "vfat", "rw"))
        install(dialogue, Materials(image, layout, setup, places.STATE), stick_guid)
    dialogue.say("The appliance is installed. Rebooting.")
    run("systemctl", "reboot")


def is_stick(disk: Disk, stick_guid: str) -> bool:
    return any(it.uuid == stick_guid for it in disk.partitions)


def install(dialogue: Dialogue, materials: Materials, stick_guid: str) -> None:
    def candidates() -> list[Disk]:
        return [it for it in disks.scan() if not is_stick(it, stick_guid)]

    file = materials.setup / places.SETTINGS_NAME
    settings = read_settings(dialogue, materials)
    receipt = receipt_for(settings)
    target = None
    if name := settings.get("install_disk"):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline and not is_present(name, candidates()):
            time.sleep(2)
        target = unattended_target(dialogue, settings, candidates(), receipt)

    while True:
        target = target or ask_for_target(dialogue, candidates())
        if target is None:
            continue
        dialogue.say(f"Installing on {target.disk.describe()}.")
        try:
            left = writing.install(target, materials, receipt)
            break
        except (OSError, ValueError, Refusal) as error:
            dialogue.say(f"That failed: {error}")
            target = None
    if materials.setup != NETBOOT_SETUP and left is not None and left != text.read_bytes(file):
        secrets.replace(file, left)
        secrets.finish_erasing(materials.setup)


def read_settings(dialogue: Dialogue, materials: Materials) -> Settings:
    materials.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    sources.keep_credential(materials.state)
    sources.keep_seed(materials.state)
    settings = sources.load(materials.setup / places.SETTINGS_NAME, materials.state)
    certificates.given(settings)
    for mistake in settings.mistakes:
        dialogue.say(f"{mistake.place}: {mistake.why}")
    if not settings.get("ssh_key") and not any((materials.setup / it).exists() for it in writing.KEY_FILES):
        dialogue.say(
            "The settings have no ssh_key. Unless the image has a key, nobody can log in to the host."
        )
    return settings


def receipt_for(settings: Settings) -> str:
    """Only what asks for the installation counts, so that a change to another setting erases nothing."""
    return f"{settings.get('install_disk')}, {settings.get('reinstall')}"


def is_present(name: str, candidates: list[Disk]) -> bool:
    try:
        disks.named(name, candidates)
    except Refusal:
        return False
    return True


def unattended_target(
    dialogue: Dialogue, settings: Settings, candidates: list[Disk], receipt: str
) -> Target | None:
    try:
        name = settings.all("install_disk")[0]
        # A machine that boots the installer first would otherwise be installed afresh at each reboot.
        if is_present(name, candidates) and receipt in writing.receipts_on(disks.named(name, candidates)):
            raise Refusal("these settings have been installed already", "remove the installer, and reboot")
        return choice.from_settings(settings, candidates)
    except Refusal as error:
        dialogue.say(str(error))
        return None
