# shellcheck shell=bash
# In the initrd: finds the disk that the firmware booted, so that boot-disk.rules gives its partitions their names.
#
# Every flashed disk has the same labels, and the same GUIDs until its first boot gives it new ones. Of several with the
# GUID that the boot loader reports, only the booted one has the entry under the name that the loader has just given it.

ROOT_LABEL=brood-root
PATIENCE_SECONDS=30

# Each has four bytes of attributes, and then text in UTF-16.
loader_variable() {
  local file=/sys/firmware/efi/efivars/$1-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f
  [[ ! -e $file ]] || tail -c +5 "$file" | tr -d '\0'
}

# The kernel's log reaches the screen and the serial port, whereas /dev/console is only one of them.
announce() { echo "<2>brood: $1" >/dev/kmsg; }

# disks_with COLUMN VALUE: prints "DISK PARTITION" for each such partition.
disks_with() {
  local disk partition value
  lsblk --raw --noheadings --output "PKNAME,KNAME,$1" | while read -r disk partition value; do
    if [[ ${value,,} == "${2,,}" ]]; then echo "$disk $partition"; fi
  done
}

has_booted_entry() {
  local status=0
  mount -t vfat -o ro,codepage=437,iocharset=iso8859-1 "/dev/$1" /run/brood-esp || return
  [[ -e /run/brood-esp/$entry ]] || status=1
  umount /run/brood-esp
  return "$status"
}

booted_disks() {
  local disk partition
  if [[ -z $guid ]]; then
    # It was not booted by systemd-boot. One flashed disk still leaves no doubt.
    disks_with LABEL "$ROOT_LABEL" | cut -d ' ' -f 1
    return
  fi
  disks_with PARTUUID "$guid" | while read -r disk partition; do
    if has_booted_entry "$partition"; then echo "$disk"; fi
  done
}

renew_guids() {
  local change=(sfdisk --quiet --no-reread --no-tell-kernel --lock) number
  "${change[@]}" --disk-id "/dev/$1" "$(</proc/sys/kernel/random/uuid)"
  for number in 1 2; do
    "${change[@]}" --part-uuid "/dev/$1" "$number" "$(</proc/sys/kernel/random/uuid)"
  done
}

guid=$(loader_variable LoaderDevicePartUUID)
entry=$(loader_variable LoaderBootCountPath | tr "\\\\" /)
entry=${entry:-loader/entries/$(loader_variable LoaderEntrySelected)}
mkdir -p /run/brood-esp

has_complained=false
while true; do
  # So that a copy is seen together with its original. A device that never settles must not stop the boot.
  udevadm settle --timeout=10 || true
  mapfile -t disks < <(booted_disks)
  ((${#disks[@]} != 1)) || break
  if ! $has_complained && ((${#disks[@]} > 1)); then
    announce "cannot tell which of ${disks[*]} was booted. Remove or wipe all but one."
    has_complained=true
  elif ! $has_complained && ((SECONDS >= PATIENCE_SECONDS)); then
    announce 'cannot see the disk that was booted. Add its driver to boot.initrd.availableKernelModules.'
    has_complained=true
  fi
  sleep 0.2
done
rmdir /run/brood-esp

disk=${disks[0]}
partitions=("/sys/class/block/$disk/$disk"*)
# The first boot goes on to add the third.
if ((${#partitions[@]} == 2)); then
  renew_guids "$disk"
  udevadm settle
fi

touch "/run/brood-boot-disk-$disk"
# /run outlives the initrd. A host that is only switched to this generation has no such file, and keeps its names.
mkdir -p /run/udev/rules.d
cp -L /etc/udev/rules.d/61-brood-boot-disk.rules /run/udev/rules.d
udevadm trigger --parent-match="/sys/class/block/$disk"
