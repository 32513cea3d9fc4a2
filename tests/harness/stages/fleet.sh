# shellcheck shell=bash
# The stage `fleet`: two labs on a bridge, with HAProxy, Prometheus and the clients running natively beside them.

need_fleet_programs() {
  local entry
  entry=$(cached fleet-programs "$(digest "$(declare -f build_fleet_programs)")" \
    'HAProxy, Prometheus and node-exporter' build_fleet_programs)
  echo "$entry/root"
}

build_fleet_programs() {
  bootstrap trixie "$1/root" --variant=extract --include='haproxy prometheus prometheus-node-exporter'
}

# test_fleet WORK PYTHON: the tests boot their own labs, from the kit in BROOD_TEST_KIT.
test_fleet() {
  local work=$1 python=$2 programs
  programs=$(need_fleet_programs)
  make_small_kit "$work/kit"
  # HAProxy's maps are in the Nix store, which is in the cache.
  nix eval --impure --raw --expr "import $REPO/tests/fleet/gateway.nix \"$work\"" |
    sed "s|/nix/store/|$CACHE&|g" >"$work/haproxy.cfg"
  echo 'nameserver 127.0.0.1' >"$work/resolv.conf"
  as_root bwrap --die-with-parent --unshare-net --unshare-pid --cap-add ALL --dev-bind / / --proc /proc --chdir "$work" \
    --ro-bind "$work/resolv.conf" "$(realpath /etc/resolv.conf)" \
    --clearenv --setenv PATH /usr/sbin:/usr/bin:/sbin:/bin --setenv HOME "$work" --setenv LANG C.UTF-8 \
    --setenv BROOD_CACHE "$CACHE" --setenv PYTHONPATH "$REPO/tests/harness/lab:$REPO/pkgs/brood-roll-out" \
    --setenv BROOD_TEST_PROGRAMS "$programs" --setenv BROOD_TEST_KIT "$work/kit" \
    --setenv BROOD_TEST_BINARIES "$work/kit/install/usr/bin" \
    timeout 25m "$python" -B -m pytest -p no:cacheprovider -xv --tb=short --durations=5 "$REPO/tests/fleet" </dev/null
}

check_fleet() {
  local work=$1 venv
  venv=$(need_client_venv)
  say "the roll-out's decisions"
  "$venv/python" -B -m pytest -p no:cacheprovider -q --tb=short "$REPO/tests/roll-out"
  if [[ -c /dev/net/tun ]]; then
    say 'a fleet of two labs, behind HAProxy'
    test_fleet "$work" "$venv/python"
  else
    skip "$work" 'the fleet of two labs, whose link needs /dev/net/tun'
  fi
}
