# shellcheck shell=bash
# The slow stage `programs`: Chromium, PostgreSQL and bubblewrap on the default guest kernel.

check_programs() {
  local kit=$1/kit image
  image=$(need_programs_image)
  # As the lab's `base`, the image is converted outside the emulator.
  make_kit_with "$kit" "$image"
  say 'Chromium, PostgreSQL and bubblewrap on the default guest kernel'
  boot_lab "$kit" --no-pool -- env PYTHONPATH=/src/tests/scenarios timeout 60m \
    python3 -m pytest -p no:cacheprovider -v --durations 0 /src/tests/programs </dev/null
}
