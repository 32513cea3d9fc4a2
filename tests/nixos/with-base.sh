# shellcheck shell=bash
# with-base.sh CMD…: makes the template `base` through the API unless it is declared, waits for its pool, and runs CMD.

if ! brood template ls --json | jq -e 'any(.name == "base" and .declared)' >/dev/null; then
  brood template build base --image "$BROOD_TEST_BASE" >&2
  brood pool set base --hot 4 >&2
fi
until brood pool ls --json | jq -e '.[] | select(.template == "base") | .hot == 4' >/dev/null; do
  if ((SECONDS > 600)); then
    brood pool ls >&2
    exit 1
  fi
  sleep 0.2
done
cd "$BROOD_TESTS" || exit
exec "$@"
