# shellcheck shell=bash
# make-stick.sh IMAGE SETTINGS BOOT-FOLDER STORE GUID: the installer's USB image.
#
# The settings have the first partition to themselves, because Windows and macOS do not show an EFI system partition.

image=$1
settings_mib=16
boot_mib=256
store_mib=$(($(stat --dereference --format=%s "$4") / 1048576 + 1))
boot_start=$((1 + settings_mib))
store_start=$((boot_start + boot_mib))

truncate --size=$((store_start + store_mib + 1))M "$image"
sfdisk --quiet "$image" <<END
label: gpt
start=1MiB, size=${settings_mib}MiB, type="Microsoft basic data", name=settings
start=${boot_start}MiB, size=${boot_mib}MiB, type="EFI System", name=installer
start=${store_start}MiB, size=${store_mib}MiB, type="Linux filesystem", name=installer-store, uuid=$5
END

place() { dd if="$1" of="$image" bs=1M seek="$2" conv=notrunc,sparse status=none; }

mkfs.vfat -C -n BROOD settings.img $((settings_mib * 1024))
mcopy -i settings.img "$2" ::
place settings.img 1

mkfs.vfat -C -F 32 -n INSTALLER boot.img $((boot_mib * 1024))
mcopy -s -i boot.img "$3"/* ::
place boot.img "$boot_start"

place "$4" "$store_start"
