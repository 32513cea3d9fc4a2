# shellcheck shell=bash
# `./dev bench`.

bench_spawn() {
  local program
  program=$(cargo_in_workspace bench --quiet --locked -p brood-zygote --bench spawn --no-run --message-format json |
    python3 -c 'import json, sys; print(*(it["executable"] for it in map(json.loads, sys.stdin) if it.get("target", {}).get("name") == "spawn"))')
  as_root "$program"
}

# install_sdk OUT REQUIREMENT: installs it for the lab's Python, which is the tools root's too.
install_sdk() {
  python3 -m venv "$1/venv"
  "$1/venv/bin/python" -m pip install --no-compile --target "$1/packages" --only-binary :all: --python-version 3.13 "$2"
  in_tools python3 -m compileall -q --invalidation-mode unchecked-hash "$1/packages"
}

# keep_state_in_ram KIT: the kit's labs then have brood's state folder on a RAM disk.
keep_state_in_ram() {
  local root=$1/install tools units=$1/install/etc/systemd/system
  tools=$(need_tools)
  install -t "$root/usr/bin" "$tools/usr/sbin/mkfs.xfs"
  install -D -t "$root/usr/lib/x86_64-linux-gnu" "$tools"/usr/lib/x86_64-linux-gnu/{libinih.so.1,liburcu.so.8}
  install -t "$root/usr/lib/lab" "$REPO/tests/harness/lab/guest/state-in-ram"
  mkdir "$units/brood.service.requires"
  ln -s /usr/lib/systemd/system/state-in-ram.service "$units/brood.service.requires"
}

# is_wanted NAME ONLY: whether a value of --only, which may be empty, asks for a part that has just the one row.
is_wanted() { [[ -z $2 || ,$2, == *,$1,* ]]; }

# make_bench_kit KIT SHARE: makes a kit with the benchmarks' program, and puts the E2B SDK in SHARE/sdk.
make_bench_kit() {
  local kit=$1 share=$2 binaries tools requirement sdk
  make_small_kit "$kit"
  keep_state_in_ram "$kit"
  binaries=$(need_binaries)
  install "$binaries/brood-bench" "$kit/install/usr/bin"
  # These are the shipped defaults, but for room to promise 500 sandboxes their memory.
  echo 'memory_overcommit = 32' >"$kit/install/etc/brood/config.toml"

  requirement=$(grep ^e2b== "$REPO/tests/clients/requirements.txt")
  sdk=$(cached bench-sdk "$(digest "$requirement")" "the E2B SDK for the lab" install_sdk "$requirement")
  cp -a "$sdk/packages" "$share/sdk"
  # The SDK makes no client without certificates, even for plain HTTP.
  tools=$(need_tools)
  install -D -m 644 {"$tools","$kit/install"}/etc/ssl/certs/ca-certificates.crt
}

# dev_bench WORK [OPTION...]
dev_bench() {
  local work=$1 options=() peer='' only='' status=0 report
  # Where each report goes, by its name in the lab's /share.
  local -A destinations=()
  shift
  while (($#)); do
    case $1 in
    --spawn) bench_spawn && return ;;
    --policy) bench_policy && return ;;
    --firecracker) peer=${2:?$1 needs a file} ;;
    --json | --chart)
      options+=("$1" "/share/${1#--}")
      destinations[${1#--}]=${2:?$1 needs a file}
      ;;
    --only) only+=${only:+,}${2:?$1 needs a value} ;;
    --samples) options+=("$1" "${2:?$1 needs a value}") ;;
    *) die "bench has no option $1" ;;
    esac
    shift 2
  done
  [[ -z $peer || -x $peer ]] || die "--firecracker needs a program, and '$peer' is not one"

  mkdir "$work/share"
  make_bench_kit "$work/kit" "$work/share"
  if [[ $peer ]]; then
    install "$peer" "$work/kit/install/usr/bin/firecracker"
    options+=(--firecracker /usr/bin/firecracker)
  fi
  [[ -z $only ]] || options+=(--only "$only")
  if is_wanted run_code "$only"; then add_interpreter "$work/kit"; fi
  if is_wanted policy "$only" && has_own_networks; then
    say 'timing changes of policy, natively'
    bench_policy >"$work/share/policy"
    options+=(--policy /share/policy)
  fi
  say 'booting the lab on the instruction clock'
  # It has more memory than other labs, for the RAM disk.
  boot_lab "$work/kit" --icount --memory 9G --no-pool --share "$work/share" -- \
    env PYTHONPATH=/share/sdk brood-bench "${options[@]}" </dev/null || status=$?
  for report in "${!destinations[@]}"; do
    [[ ! -e $work/share/$report ]] || cp "$work/share/$report" "${destinations[$report]}"
  done
  return "$status"
}
