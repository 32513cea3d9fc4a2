# shellcheck shell=bash
# The slow stage `e2b`: E2B's own tests of its Python SDK, from the checkout of e2b-dev/E2B that E2B=DIR names.

# run_e2b_tests KIT [PYTEST-ARGUMENT...]: runs the tests of sandboxes with the checkout's own SDK.
run_e2b_tests() {
  local kit=$1 sdk venv
  [[ -d ${E2B:-}/packages/python-sdk ]] || die "E2B=DIR must name a checkout of e2b-dev/E2B, and '${E2B:-}' is not one"
  sdk=$(realpath "$E2B/packages/python-sdk")
  venv=$(need_venv e2b-tests "$sdk" pytest==9.2.0 pytest-asyncio==1.3.0 pytest-timeout==2.4.0)
  # The tests' own limit of 30 s is too short for emulation.
  (cd "$sdk" && with_scratch_folder beside dev_beside --kit "$kit" -- env PYTHONPATH="$REPO/tests/e2b" \
    "$venv/python" -B -m pytest -p no:cacheprovider -p exceptions --timeout 300 -v -rfEx --tb=short --durations=5 \
    tests/sync/{sandbox,api}_sync "${@:2}")
}

check_e2b() {
  make_kit "$1/kit"
  say "E2B's own tests of sandboxes"
  run_e2b_tests "$1/kit" </dev/null
}
