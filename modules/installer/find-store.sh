# shellcheck shell=bash
# find-store.sh GUID: in the installer's initrd, gives NixOS's netboot module its store, however the machine was booted.

if [[ -e /nix-store.squashfs ]]; then
  # A netboot's settings come in the initrd too, of which only /run outlives it.
  mkdir -m 700 /run/brood-installer
  [[ ! -e /brood-settings.txt ]] || cp /brood-settings.txt /run/brood-installer
else
  udevadm wait "/dev/disk/by-partuuid/$1"
  ln -s "/dev/disk/by-partuuid/$1" /nix-store.squashfs
fi
