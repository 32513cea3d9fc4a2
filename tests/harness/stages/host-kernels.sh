# shellcheck shell=bash
# The stage `host-kernels`: paused sandboxes and saved templates go from one host kernel to another, and back.

# boot_and_test WORK MACHINE TEST: boots a lab whose data disk lasts, for one test.
boot_and_test() {
  local work=$1
  boot_lab "$work/kit" --machine "$2" --disk "$work/data.img" --share "$work/share" -- \
    env PYTHONPATH=/src/tests/scenarios timeout 10m \
    python3 -m pytest -p no:cacheprovider -v "/src/tests/host-kernels/test_boots.py::$3" </dev/null
}

check_host-kernels() {
  local work=$1 older newer
  make_small_kit "$work/kit"
  older=$(need_older_lab_root)
  newer=$(need_lab_root)
  mkdir "$work/share"
  say 'a paused sandbox and a saved template on Linux 6.12, then 6.18, then 6.12'
  boot_and_test "$work" "$older" test_pause_on_the_older_kernel
  boot_and_test "$work" "$newer" test_resume_on_the_newer_kernel
  boot_and_test "$work" "$older" test_resume_on_the_older_kernel_again
}
