# shellcheck shell=bash
# The stages of the guests' kernels: `kernel`, and the slow `same-kernel` and `full-kernel`.

check_kernel() {
  local source
  source=$(need_linux_source)
  say 'the kernel recipe refuses options that it cannot honour'
  in_tools --ro-bind "$source" /tmp/linux tests/kernel/recipe.sh /tmp/linux
}

check_same-kernel() {
  local first second
  first=$(need_kernel)
  # It has the first build's key, so it is built again whenever the recipe or the compiler changes.
  second=$(need_vmlinux kernel-again minimal /tmp/some/other/place)
  cmp "$first" "$second" || die 'two builds of the guest kernel differ'
  say 'two builds of the guest kernel are identical'
}

check_full-kernel() {
  local kit=$1/kit kernel binaries
  make_kit "$kit"
  kernel=$(need_full_kernel)
  binaries=$(need_debug_binaries)
  make_next_build "$kit/images/next" "$binaries" "$kernel"
  say 'Podman on the full guest kernel, and an update to that kernel and to an unoptimised build'
  boot_lab "$kit" --no-pool -- env BROOD_TEST_FULL_KERNEL=/images/next/vmlinux timeout 30m \
    python3 -m pytest -p no:cacheprovider -v /src/tests/scenarios/test_{containers,updates}.py </dev/null
}
