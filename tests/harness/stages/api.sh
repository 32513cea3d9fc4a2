# shellcheck shell=bash
# The stage `api`: every operation of the OpenAPI file, from beside a lab.

check_api() {
  local kit=$1/kit venv
  venv=$(need_venv schemathesis -r "$REPO/tests/api/requirements.txt")
  make_small_kit "$kit"
  say 'the API against its OpenAPI file, by schemathesis'
  beside_lab "$kit" timeout 15m "$venv/python" -B -m pytest -p no:cacheprovider -q --tb=short --durations=5 "$REPO/tests/api"
}
