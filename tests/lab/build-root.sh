#!/usr/bin/env bash
# Turns the Debian tree in OUT/root into what QEMU boots: vmlinuz, initramfs and root.img.
# Runs in the tools root.
set -euo pipefail
cd "$1"
version=$(basename root/usr/lib/modules/*)
depmod -b root "$version"
cp "root/boot/vmlinuz-$version" vmlinuz

# Decompressing under emulation is slow, so the modules that every boot needs go into the
# initramfs uncompressed, listed in load order.
mkdir -p early/{bin,modules}
cp /usr/bin/busybox early/bin
modprobe -d root -S "$version" --show-depends -a \
  virtio_pci virtio_blk virtio_console virtio_rng ext4 xfs 9pnet_virtio 9p kvm |
  awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
  while read -r module; do
    name=$(basename "$module" .xz)
    xz -dc "$module" >"early/modules/$name"
    echo "$name" >>early/modules/order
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
rm -rf root early
