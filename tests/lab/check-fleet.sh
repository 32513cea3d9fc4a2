# shellcheck shell=bash disable=SC2154
# The stage `fleet`: two labs on a bridge, with HAProxy, Prometheus and the clients running natively beside them.

fleet_packages=(haproxy prometheus prometheus-node-exporter)

build_fleet_programs() { bootstrap "$1/root" --variant=extract --include="${fleet_packages[*]}"; }

# fleet [PYTEST-ARGUMENT...]
fleet() (
  need_lab
  local python programs name settings=()
  python=$(need_venv "$repo/tests/clients/requirements.txt")
  programs=$(cached fleet-programs "$(digest "${fleet_packages[@]}" "$(declare -f build_fleet_programs)")" \
    'HAProxy, Prometheus and node-exporter' build_fleet_programs)/root
  work=$(mktemp -d "$cache/fleet.XXXXXX")
  trap 'as_root rm -rf "$work"' EXIT
  # Its maps are in the Nix store, which is in the cache.
  nix eval --impure --raw --expr "import $repo/tests/fleet/gateway.nix \"$work\"" |
    sed "s|/nix/store/|$cache&|g" >"$work/haproxy.cfg"
  echo 'nameserver 127.0.0.1' >"$work/resolv.conf"
  # With these, the tests can boot labs and need no cargo.
  for name in tools qemu kernel lab_root base_image test_images binaries data_disk; do
    settings+=(--setenv "$name" "${!name}")
  done
  (($#)) || set -- "$repo/tests/fleet"
  as_root bwrap --die-with-parent --unshare-net --unshare-pid --cap-add ALL --dev-bind / / --proc /proc --chdir "$work" \
    --ro-bind "$work/resolv.conf" "$(realpath /etc/resolv.conf)" \
    --clearenv --setenv PATH /usr/sbin:/usr/bin:/sbin:/bin --setenv HOME "$work" --setenv LANG C.UTF-8 "${settings[@]}" \
    --setenv BROOD_CACHE "$cache" --setenv PYTHONPATH "$repo/tests/clients:$repo/pkgs/brood-roll-out" \
    --setenv BROOD_TEST_PROGRAMS "$programs" --setenv BROOD_TEST_BINARIES "$binaries" \
    timeout 25m "$python" -B -m pytest -p no:cacheprovider -xv --tb=short --durations=5 "$@" </dev/null
)

check_fleet() {
  install_host_packages
  say "the roll-out's decisions"
  "$(need_venv "$repo/tests/clients/requirements.txt")" -B -m pytest -p no:cacheprovider -q --tb=short "$repo/tests/roll-out"
  if [[ -c /dev/net/tun ]]; then
    say 'a fleet of two labs, behind HAProxy'
    fleet
  else
    skip 'the fleet of two labs, whose link needs /dev/net/tun'
  fi
}
