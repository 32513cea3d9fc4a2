# shellcheck shell=bash
# `./dev bench --policy`, and the tests of brood-net that use this machine's kernel in the same way.

# net_program bench|test NAME: builds that target of the crate, and prints its program.
net_program() {
  cargo_in_workspace "$1" --quiet --locked -p brood-net "--$1" "$2" --no-run --message-format json |
    python3 -c 'import json, sys; print(*(it["executable"] for it in map(json.loads, sys.stdin) if it.get("target", {}).get("name") == sys.argv[1]))' "$2"
}

has_own_networks() { [[ -c /dev/net/tun ]] && as_root unshare --net nft list ruleset 2>/dev/null; }

bench_policy() {
  local program
  has_own_networks || die 'this needs network namespaces, nftables and /dev/net/tun'
  program=$(net_program bench policy)
  as_root "$program"
}

# test_filter WORK
test_filter() {
  local program
  if ! has_own_networks; then
    skip "$1" "the tests of brood-net's filter, which need network namespaces, nftables and /dev/net/tun"
    return
  fi
  say "brood-net's filter, on this machine's kernel"
  program=$(net_program test kernel)
  as_root "$program" --quiet --ignored
}
