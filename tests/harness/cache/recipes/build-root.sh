#!/usr/bin/env bash
# Turns the Debian tree in OUT/root into what QEMU boots: vmlinuz, initramfs and root.img.
# The tree stays, for running the lab's Python outside it. Runs in the tools root.
set -euo pipefail
cd "$1"
version=$(basename root/usr/lib/modules/*)
depmod -b root "$version"
cp "root/boot/vmlinuz-$version" vmlinuz

# modules_for NAME...: prints the files of those modules and of what they need, in load order.
modules_for() {
  modprobe -d root -S "$version" --show-depends -a "$@" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }'
}

# Under emulation, decompressing a module and checking its signature and its type information take seconds. So the
# modules that a lab uses lose all three.
early_modules=(virtio_pci virtio_blk virtio_console virtio_rng ext4 xfs 9pnet_virtio 9p kvm)
mapfile -t firewall_modules < <(find root/usr/lib/modules -name 'nft_*' -o -name nf_conntrack_netlink.ko.xz |
  sed 's|.*/||; s|\.ko.*||')
modules_for "${early_modules[@]}" "${firewall_modules[@]}" kvm_amd kvm_intel tun veth virtio_net |
  while read -r module; do
    xz -d "$module"
    objcopy --remove-section=.BTF "${module%.xz}"
  done
depmod -b root "$version"

mkdir -p early/{bin,modules}
cp /usr/bin/busybox early/bin
modules_for "${early_modules[@]}" | while read -r module; do
  cp "$module" early/modules
  basename "$module" >>early/modules/order
done
(cd early && find . | cpio --quiet -o -H newc) >initramfs

echo lab >root/etc/hostname
printf '127.0.0.1 localhost lab\n::1 localhost\n' >root/etc/hosts
: >root/etc/resolv.conf
systemd_units=root/etc/systemd/system
# Nothing may run beside a benchmark, and nobody logs in.
for unit in timers.target getty.target systemd-logind.service e2scrub_reap.service ldconfig.service \
  systemd-journal-catalog-update.service systemd-firstboot.service; do
  ln -sf /dev/null "$systemd_units/$unit"
done
mkdir -p root/{src,share,images,var/lib/brood}
mke2fs -q -t ext4 -O ^has_journal -d root root.img 4G
rm -r early
