# shellcheck shell=bash
# `./dev lab`, `./dev beside` and `./dev demo`.

# dev_lab WORK [--release] [--interpreter] [--kit KIT] [OPTION-OF-BOOT_LAB...] [-- COMMAND...]
dev_lab() {
  local work=$1 kit='' wants_release=false wants_interpreter=false arguments=()
  shift
  while (($#)); do
    case $1 in
    --release) wants_release=true ;;
    --interpreter) wants_interpreter=true ;;
    --kit)
      kit=${2:?$1 needs a folder}
      shift
      ;;
    --share | --overlay | --disk | --machine | --tap | --tsc-khz)
      arguments+=("$1" "${2:?$1 needs a value}")
      shift
      ;;
    --icount | --numa | --no-pool) arguments+=("$1") ;;
    --) break ;;
    -*) die "lab has no option $1" ;;
    *) break ;;
    esac
    shift
  done
  if [[ -z $kit ]]; then
    kit=$work/kit
    make_kit "$kit"
    add_next_build "$kit"
  fi
  if $wants_release; then add_release "$kit"; fi
  if $wants_interpreter; then add_interpreter "$kit"; fi
  boot_lab "$kit" "${arguments[@]}" "$@"
}

# dev_beside WORK [--kit KIT] [--] COMMAND...
dev_beside() {
  local work=$1 kit='' groups
  shift
  while (($#)); do
    case $1 in
    --kit)
      kit=$(realpath "${2:?$1 needs a folder}")
      shift 2
      ;;
    --) shift && break ;;
    -*) die "beside has no option $1" ;;
    *) break ;;
    esac
  done
  (($#)) || die 'beside needs a command'
  if [[ -z $kit ]]; then
    kit=$work/kit
    make_kit "$kit"
    add_interpreter "$kit"
  fi
  # The way into the network namespace leads through root, and loses the caller's variables and identity.
  env -0 >"$work/environment"
  read -ra groups < <(id -G)
  beside_lab "$kit" /usr/bin/python3 -B "$REPO/tests/harness/lab/beside.py" --folder "$PWD" \
    --environment "$work/environment" --groups "${groups[@]}" --user "$EUID" -- "$@"
}

dev_demo() {
  local work=$1
  say 'setting up; what is slow to build is kept for the next run'
  make_kit "$work/kit"
  say 'booting the lab and warming a pool, about half a minute'
  boot_lab "$work/kit" -- /src/tests/harness/lab/guest/demo.sh </dev/null
}
