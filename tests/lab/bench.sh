# shellcheck shell=bash disable=SC2154
# `./dev bench`.

bench_spawn() {
  install_host_packages
  local program
  program=$(cargo_in_workspace bench --quiet --locked -p brood-zygote --bench spawn --no-run --message-format json |
    python3 -c 'import json, sys; print(*(it["executable"] for it in map(json.loads, sys.stdin) if it.get("target", {}).get("name") == "spawn"))')
  as_root "$program"
}

# For the lab's Python, which is the tools root's too.
install_sdk() {
  python3 -m venv "$1/venv"
  "$1/venv/bin/python" -m pip install --no-compile --target "$1/packages" --only-binary :all: --python-version 3.13 "$2"
  in_tools python3 -m compileall -q --invalidation-mode unchecked-hash "$1/packages"
}

bench() {
  local options=() copies=() peer='' status=0 sdk
  while (($#)); do
    case $1 in
    --spawn) bench_spawn && return ;;
    --firecracker) peer=${2:?$1 needs a file} ;;
    --json | --chart) options+=("$1" "/share/${1#--}") copies+=("${1#--}" "${2:?$1 needs a file}") ;;
    --only | --samples) options+=("$1" "${2:?$1 needs a value}") ;;
    *) die "bench has no option $1" ;;
    esac
    shift 2
  done
  [[ -z $peer || -x $peer ]] || die "--firecracker needs a program, and '$peer' is not one"
  need_lab
  work=$(mktemp -d)
  trap 'as_root rm -rf "$work"' EXIT
  local lab_overlay=$work/root
  install -D "$binaries/brood-bench" "$lab_overlay/usr/bin/brood-bench"
  [[ -z $peer ]] || { install "$peer" "$lab_overlay/usr/bin/firecracker" && options+=(--firecracker /usr/bin/firecracker); }
  # The shipped defaults, but for room to promise 500 sandboxes their memory.
  echo 'memory_overcommit = 32' | install -D -m 644 /dev/stdin "$lab_overlay/etc/brood/config.toml"
  sdk=$(grep ^e2b== "$repo/tests/clients/requirements.txt")
  # It makes no client without them, even for plain HTTP.
  install -D -m 644 {"$tools","$lab_overlay"}/etc/ssl/certs/ca-certificates.crt
  mkdir "$work/share"
  cp -a "$(cached bench-sdk "$(digest "$sdk")" "the E2B SDK for the lab" install_sdk "$sdk")/packages" "$work/share/sdk"
  say 'booting the lab on the instruction clock'
  lab --icount --share "$work/share" -- env PYTHONPATH=/share/sdk brood-bench "${options[@]}" </dev/null || status=$?
  set -- "${copies[@]}"
  while (($#)); do
    [[ ! -e $work/share/$1 ]] || cp "$work/share/$1" "$2"
    shift 2
  done
  return "$status"
}
