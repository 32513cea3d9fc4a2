# shellcheck shell=bash
# Booting a lab from a kit.

# boot_lab KIT [OPTION...] [--] [COMMAND...]: runs the command, or a shell, as root in a fresh lab.
#
#   --icount        The lab has one CPU, and its time is counted instructions.
#   --numa          It has two NUMA nodes.
#   --memory SIZE   It has that much memory, in place of 6G.
#   --share DIR     It has that folder at /share.
#   --overlay DIR   That folder's files go over its root, after brood's own.
#   --disk FILE     Its data disk is that file in the cache, which keeps its changes. A new one starts as the kit's.
#   --machine DIR   It boots that kernel and root disk in place of the kit's.
#   --tap NAME      It has a network card on that tap.
#   --tsc-khz RATE  Its kernel takes that for the TSC's rate, in place of what it measures.
#   --no-pool       The command starts once the templates are built, and none has a pool.
boot_lab() { with_scratch_folder run boot_lab_in "$@"; }

# boot_lab_in RUN KIT [OPTION...] [--] [COMMAND...]
boot_lab_in() {
  local run=$1 kit=$2
  shift 2
  local root=$run/files/install machine=$kit/machine data_disk=$kit/data.img
  local options=() mounts=() network=(--unshare-net) image
  umask 022
  mkdir "$run/files"
  cp -a "$kit/install" "$root"

  while (($#)); do
    case $1 in
    --icount | --numa) options+=("$1") ;;
    --no-pool) touch "$root/etc/lab/no-pool" ;;
    --share)
      [[ -d ${2:-} ]] || die "--share needs a folder, and '${2:-}' is not one"
      touch "$root/etc/lab/share"
      mounts+=(--bind "$(realpath "$2")" /mnt/share)
      options+=(--share /mnt/share)
      shift
      ;;
    --overlay)
      cp -a --remove-destination "${2:?$1 needs a folder}/." "$root"
      shift
      ;;
    --disk)
      data_disk=${2:?$1 needs a file}
      [[ -e $data_disk ]] || cp --sparse=always "$kit/data.img" "$data_disk"
      options+=(--lasting)
      shift
      ;;
    --machine)
      machine=${2:?$1 needs a folder}
      shift
      ;;
    --tap)
      network=(--dev-bind /dev/net/tun /dev/net/tun)
      options+=(--tap "${2:?$1 needs a name}")
      shift
      ;;
    --memory | --tsc-khz)
      options+=("$1" "${2:?$1 needs a value}")
      shift
      ;;
    --) shift && break ;;
    -*) die "lab has no option $1" ;;
    *) break ;;
    esac
    shift
  done
  (($#)) || options+=(--shell)
  if (($#)); then printf '%s\0' "$@"; fi >"$root/etc/lab/command"

  install "$REPO/tests/harness/lab/guest/init" "$run/files"
  # shellcheck disable=SC2016 # The inner shell expands it.
  in_tools --chdir "$run/files" sh -c '{ cat "$1" && find . | cpio --quiet -o -H newc -R 0:0; } >../initramfs' \
    - "$machine/initramfs" </dev/null

  for image in "$kit"/images/*; do mounts+=(--ro-bind "$image" "/images/${image##*/}"); done
  mounts+=(--ro-bind "$kit/scenarios" /src/tests/scenarios)
  [[ ! -e /dev/kvm ]] || mounts+=(--dev-bind /dev/kvm /dev/kvm)
  in_tools "${network[@]}" --ro-bind /sys /sys --tmpfs /images "${mounts[@]}" \
    python3 tests/harness/lab/machine.py --qemu "$kit/qemu" --root "$machine" --data "$data_disk" \
    --images /images --run "$run" "${options[@]}"
}

# beside_lab KIT COMMAND...: runs the command on this machine, at full speed and in an empty folder, with no network but
# a fresh lab's API. That is at $BROOD_TEST_URL, and takes $BROOD_TEST_KEY and $BROOD_TEST_ADMIN_KEY.
beside_lab() { with_scratch_folder link beside_lab_in "$@"; }

# beside_lab_in LINK KIT COMMAND...
beside_lab_in() {
  local link=$1 kit=$2 status=0
  shift 2
  mkfifo "$link"/{to,from}-lab
  mkdir "$link/client"
  echo 'nameserver 127.0.0.1' >"$link/resolv.conf"
  boot_lab "$kit" -- python3 /src/tests/harness/lab/link.py inside <"$link/to-lab" >"$link/from-lab" 2>"$link/log" &
  as_root bwrap --die-with-parent --unshare-net --unshare-pid --dev-bind / / --proc /proc --chdir "$link/client" \
    --ro-bind "$link/resolv.conf" "$(realpath /etc/resolv.conf)" \
    --clearenv --setenv PATH "$PATH" --setenv HOME "$link/client" --setenv LANG C.UTF-8 \
    /usr/bin/python3 "$REPO/tests/harness/lab/link.py" outside "$link"/{from,to}-lab "$@" || status=$?
  # Were the link never opened, the lab would wait for it for ever.
  : <>"$link/to-lab" 3<>"$link/from-lab"
  wait $! || status=$?
  ((status == 0)) || cat "$link/log" >&2
  return "$status"
}
