#!/usr/bin/env bash
# Builds Debian's QEMU source into OUT, with the three fixes that emulated SVM needs. Without them
# guests hang, triple-fault or die. Runs in the tools root.
set -euo pipefail
out=$1
cd /tmp
dpkg-source --no-check -x /usr/src/qemu_*.dsc qemu
cd qemu

# fix FILE SED-SCRIPT: fails when the script no longer matches.
fix() {
  sed -i.before "$2" "$1"
  if cmp -s "$1" "$1.before"; then
    echo "$1 has changed: check whether QEMU still needs this fix" >&2
    exit 1
  fi
}

# VMRUN leaves an injected interrupt pending after delivering it, so it can arrive twice.
fix target/i386/tcg/system/svm_helper.c \
  '/case SVM_EVTINJ_TYPE_INTR:/,/break;/ s/do_interrupt_x86_hardirq(.*);/& cs->exception_index = -1;/'
# Any CPU's thread rewrites the first CPU's hflags2, racing with the SVM flags kept there.
fix target/i386/tcg/system/fpu_helper.c \
  's/env->hflags2 &= ~HF2_IGNNE_MASK;/if (env->hflags2 \& HF2_IGNNE_MASK) &/'
# A delivered event leaves its type behind, for which Linux 6.18 refuses to emulate a guest's MMIO.
fix target/i386/tcg/seg_helper.c 's/event_inj & ~SVM_EVTINJ_VALID/0/'

# The other changes only save time. A block whose code is overwritten is marked invalid, and each look-up checks that
# mark, so no CPU's jump cache needs emptying.
fix accel/tcg/tb-maint.c '/^ *tb_jmp_cache_inval_tb(tb);/d'
# A write to a control register changes neither physical nor nested addresses, which have the last two TLBs.
fix target/i386/helper.c \
  '/^void cpu_x86_update_cr0/,$ s/tlb_flush(\(.*\));/tlb_flush_by_mmuidx(\1, (1 << MMU_PHYS_IDX) - 1);/'
# Each switch between processes, or to a guest, flushes the TLB. QEMU would then empty the jump cache, and spend a
# quarter of its time on finding the same blocks again. Here a flush only begins a new epoch. An entry from an earlier
# epoch still serves if its address leads to the block's one physical page. That also lets the cache be larger.
fix accel/tcg/tb-jmp-cache.h \
  's/TB_JMP_CACHE_BITS 12/TB_JMP_CACHE_BITS 14/; s/struct rcu_head rcu;/& uint64_t epoch;/; s/vaddr pc;/& uint64_t epoch;/'
fix accel/tcg/cputlb.c 's/tcg_flush_jmp_cache(cpu);/if (cpu->tb_jmp_cache) { cpu->tb_jmp_cache->epoch++; }/'
fix accel/tcg/cpu-exec.c 's/^ *goto hit;/\
    if (likely(jc->array[hash].epoch == jc->epoch)) { goto hit; }\
    if (tb_page_addr0(tb) != -1 \&\& tb_page_addr1(tb) == -1 \&\&\
        tb_page_addr0(tb) == get_page_addr_code(cpu_env(cpu), pc)) {\
        jc->array[hash].epoch = jc->epoch;\
        goto hit;\
    }/
  s/jc->array\[hash\].pc = pc;/& jc->array[hash].epoch = jc->epoch;/'
# A CPU that spins is waiting for another, whose thread may need this core.
fix target/i386/tcg/misc_helper.c '/void helper_pause/,/^}/ s/cpu_loop_exit(cs);/if (cs->tcg_cflags \& CF_PARALLEL) { g_thread_yield(); } &/'
# Clearing each function's variables and registers slows the emulator's small helpers.
fix meson.build '/^qemu_common_flags += cc.get_supported_arguments(hardening_flags)/d'

# The option ROMs that boot a kernel. Debian's configure leaves them out.
printf '%s\n' TOPSRC_DIR=/tmp/qemu CC=gcc CCAS=gcc LD=ld OBJCOPY=objcopy PYTHON=python3 >pc-bios/optionrom/config.mak
make -C pc-bios/optionrom linuxboot_dma.bin kvmvapic.bin
cp pc-bios/optionrom/*.bin /usr/share/seabios/{bios-256k,vgabios-stdvga}.bin "$out"

for_the_lab=(Q35 HPET NVDIMM SERIAL_ISA VIRTIO_PCI VIRTIO_BLK VIRTIO_9P VIRTIO_SERIAL VIRTIO_RNG VIRTIO_NET)
for_nixos=(I440FX NVME_PCI VHOST_USER_FS USB_UHCI USB_HID USB_HUB VIRTIO_INPUT VIRTIO_SCSI VMW_PVSCSI_SCSI_PCI VGA_PCI)
for_servers=(TPM_CRB TPM_EMULATOR USB_XHCI_PCI USB_STORAGE_CLASSIC)
printf 'CONFIG_%s=y\n' "${for_the_lab[@]}" "${for_nixos[@]}" "${for_servers[@]}" >configs/devices/x86_64-softmmu/lab.mak
./configure --target-list=x86_64-softmmu --without-default-features --without-default-devices \
  --with-devices-x86_64=lab --enable-tcg --enable-kvm --enable-virtfs --enable-attr \
  --enable-slirp --enable-vde --enable-vhost-user --enable-tpm --enable-lto --disable-stack-protector \
  --disable-download --disable-install-blobs --disable-debug-info --disable-qom-cast-debug --disable-werror
make -j"$(nproc)" qemu-system-x86_64
install -s build/qemu-system-x86_64 "$out"
