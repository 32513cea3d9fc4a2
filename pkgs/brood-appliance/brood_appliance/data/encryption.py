"""LUKS, with a key that the TPM holds."""

import json
import secrets
from pathlib import Path

from ..system import Refusal, attempt, run

CONTENT = "crypto_LUKS"
NAME = "brood-data"
DEVICE = f"/dev/mapper/{NAME}"
# systemd's tools have the TPM's part built in, and then need not find libcryptsetup's plugin for it.
SYSTEMD = ("env", "SYSTEMD_CRYPTSETUP_USE_TOKEN_MODULE=0")
UNLOCK = "run `ssh root@HOST brood-appliance unlock <FILE`, with the recovery key in FILE"


def has_tpm() -> bool:
    """Only a TPM 2.0 has this device."""
    return Path("/sys/class/tpmrm/tpmrm0").exists()


def is_open() -> bool:
    return Path(DEVICE).exists()


def create(device: str) -> None:
    # It lives only until the TPM has a key of its own. Being random, it needs no slow hash.
    first_key = secrets.token_hex(32)
    hashing = ["--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000"]
    options = ["--batch-mode", "--type=luks2", "--sector-size=4096", "--key-file=-", *hashing]
    run("cryptsetup", "luksFormat", *options, device, stdin=first_key)
    try:
        enrol_tpm(device, first_key, "--wipe-slot=password")
        open_with_tpm(device)
    except Refusal as error:
        fix = "clear the TPM in the firmware's setup, or set encrypt = no"
        raise Refusal(f"the TPM cannot hold the data's key: {error.found}", fix) from None


def enrol_tpm(device: str, key: str, *options: str) -> None:
    # Without Secure Boot, no measurement proves anything. Bound to none, the key outlasts updates of kernel and firmware.
    tpm = ["--tpm2-device=auto", "--tpm2-pcrs="]
    run(*SYSTEMD, "systemd-cryptenroll", "--unlock-key-file=/dev/stdin", *tpm, *options, device, stdin=key)


def open_with_tpm(device: str) -> None:
    # Without the queues, a guest's page fault is decrypted at once and not by another thread.
    options = "tpm2-device=auto,headless,discard,no-read-workqueue,no-write-workqueue"
    if not has_tpm():
        raise Refusal("the data is encrypted, and this machine has no TPM", UNLOCK)
    result = attempt(*SYSTEMD, "systemd-cryptsetup", "attach", NAME, device, "-", options)
    if result.returncode:
        print(result.stderr, end="")
        raise Refusal("the data is encrypted, and this machine's TPM does not unlock it", UNLOCK)


def open_with_recovery_key(device: str, key: str) -> None:
    """Also gives this machine's TPM a key, in place of the TPM that had one."""
    options = ["--allow-discards", "--perf-no_read_workqueue", "--perf-no_write_workqueue"]
    result = attempt(
        "cryptsetup", "open", "--disable-external-tokens", "--key-file=-", *options, device, NAME, stdin=key
    )
    if result.returncode:
        raise Refusal(f"that key does not unlock the data: {result.stderr.strip()}")
    if has_tpm():
        # Otherwise systemd would take the old TPM's key for this one's, and add none.
        run("systemd-cryptenroll", "--wipe-slot=tpm2", device)
        enrol_tpm(device, key)


def close() -> None:
    if is_open():
        run("cryptsetup", "close", NAME)


def has_recovery_key(device: str) -> bool:
    header = json.loads(run("cryptsetup", "luksDump", "--dump-json-metadata", device))
    return any(token["type"] == "systemd-recovery" for token in header["tokens"].values())


def make_recovery_key(device: str) -> str:
    """It is made only when it is asked for, so the host never has to keep it. Any earlier one stops working."""
    options = ["--unlock-tpm2-device=auto", "--recovery-key", "--wipe-slot=recovery"]
    return run(*SYSTEMD, "systemd-cryptenroll", *options, device).strip()
