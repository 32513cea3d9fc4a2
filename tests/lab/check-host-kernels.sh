# shellcheck shell=bash disable=SC2154
# The stage `host-kernels`: paused sandboxes and saved templates go from one host kernel to another, and back.

# Debian 13's own series.
older_kernel_package='^linux-image-6\.12\.[0-9]+\+deb13-amd64$'

# The lab's root disk, with the older kernel to boot it.
need_older_lab_root() {
  need_lab_root
  older_lab_root=$(cached older-lab-root \
    "$(digest "$older_kernel_package" "$(basename "$lab_root")" "$repo/tests/lab/build-other-kernel.sh")" \
    'an older kernel for the lab' build_older_lab_root)
}

build_older_lab_root() {
  fetch_debian "$1" trixie "$older_kernel_package"
  in_tools tests/lab/build-other-kernel.sh "$1"
  ln -s "../$(basename "$lab_root")/root.img" "$1"
}

# boot_and_test ROOT TEST: one boot of a lab whose data disk lasts.
boot_and_test() {
  lab_root=$1 lab_disk=$work/data.img lab --share "$work" -- env PYTHONPATH=/src/tests/scenarios timeout 10m \
    python3 -m pytest -p no:cacheprovider -v "/src/tests/host-kernels/test_boots.py::$2" </dev/null
}

check_host-kernels() (
  say 'a paused sandbox and a saved template on Linux 6.12, then 6.18, then 6.12'
  need_lab
  need_older_lab_root
  work=$(mktemp -d "$cache/host-kernels.XXXXXX")
  trap 'as_root rm -rf "$work"' EXIT
  boot_and_test "$older_lab_root" test_pause_on_the_older_kernel
  boot_and_test "$lab_root" test_resume_on_the_newer_kernel
  boot_and_test "$older_lab_root" test_resume_on_the_older_kernel_again
)
