# shellcheck shell=bash
# Builds of brood: today's, the released commit's, and the data disk that today's daemon makes.

require_cargo() { command -v cargo >/dev/null || die 'Rust is not installed; brood needs cargo 1.95 or later'; }

# Cargo goes by modification times, and a checkout renews them all. So it works on a copy, in which a file is
# written only when its content has changed.
cargo_in_workspace() {
  require_cargo
  flock "$CACHE/workspace.lock" rsync --recursive --links --checksum --delete --exclude /target --exclude /fuzz/target \
    "$REPO/pkgs/brood/" "$CACHE/workspace"
  (cd "$CACHE/workspace" && CARGO_TARGET_DIR=$CACHE/target cargo "$@")
}

# compile_brood CARGO: as on the appliance, the host's programs are linked dynamically and the agent statically.
compile_brood() {
  "$1" build --locked --release --workspace --exclude brood-agent &&
    CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS='-C target-feature=+crt-static' \
      "$1" build --locked --release --package brood-agent --target x86_64-unknown-linux-gnu
}

# Prints the folder of today's programs for the host.
need_binaries() {
  local log=$CACHE/cargo.log binaries=$CACHE/target/release
  [[ -e $binaries/brood ]] || say "building brood, about 5 minutes (log: $log)"
  compile_brood cargo_in_workspace >"$log" 2>&1 </dev/null || {
    cat "$log" >&2
    die 'could not build brood'
  }
  echo "$binaries"
}

# agent_beside BINARIES: prints the agent that was built with those programs.
agent_beside() { echo "$1/../x86_64-unknown-linux-gnu/release/brood-agent"; }

# Prints the folder of today's programs, unoptimised and with their debug assertions.
need_debug_binaries() {
  cargo_in_workspace build --quiet --locked
  echo "$CACHE/target/debug"
}

# It is fetched anew each month.
need_newest_glibc() { need_debian_package newest-glibc "$(date +%Y-%m)" sid '^libc6$'; }

# make_next_build OUT BINARIES KERNEL: makes another build for a scenario to update to. It has that guest kernel, and
# those programs on the newest glibc that Debian has.
make_next_build() {
  local out=$1 binaries=$2 kernel=$3 glibc
  glibc=$(need_newest_glibc)
  install -D -s -t "$out/bin" "$binaries"/brood-{daemon,net,zygote}
  install -m 644 "$kernel" "$out/vmlinux"
  install -D -t "$out/lib" "$glibc"/usr/lib/x86_64-linux-gnu/{ld-linux-x86-64.so.2,libc.so.6,libm.so.6}
  # In one call, patchelf 0.18 damages the program.
  patchelf --force-rpath --set-rpath /images/next/lib "$out"/bin/*
  patchelf --set-interpreter /images/next/lib/ld-linux-x86-64.so.2 "$out"/bin/*
}

# Prints the commit that users run. Today's build must open what it stored, and it must serve again after a rollback.
release_commit() { cat "$REPO/tests/release/commit"; }

# A shallow clone lacks the released commit.
has_release_source() { git -C "$REPO" cat-file -e "$(release_commit)^{commit}" 2>/dev/null; }

# The folder has the released commit's programs in bin/, and its units in units/.
need_release() {
  local commit
  commit=$(release_commit)
  has_release_source || die "this clone lacks the released commit $commit; run git fetch --unshallow"
  cached release "$(digest "$commit" "$(declare -f build_release compile_brood)")" \
    'the released commit, about 4 minutes' build_release "$commit"
}

# build_release OUT COMMIT
build_release() {
  local out=$1 commit=$2 binaries
  mkdir -p "$out/source/target"
  git -C "$REPO" archive "$commit:pkgs/brood" | tar -x -C "$out/source"
  cd "$out/source" || return
  # Most dependencies are today's too, so the build starts from a copy of those. Cargo would take today's brood crates
  # for the release's, unless their records were left behind.
  binaries=$(need_binaries)
  rsync --archive --exclude 'brood*' --exclude 'libbrood*' "$binaries" "$binaries/../x86_64-unknown-linux-gnu" target
  CARGO_TARGET_DIR=$PWD/target compile_brood cargo
  install -D -t "$out/bin" target/release/brood{,-daemon,-net,-zygote} "$(agent_beside target/release)"
  cp -r units "$out"
  rm -r "$out/source"
}

# need_data_disk BINARIES BASE-IMAGE [INTERPRETER-IMAGE]: prints the lab's /var/lib/brood, which is XFS with reflinks.
# The images are imported here, outside the emulator, where that takes seconds instead of minutes.
need_data_disk() {
  local daemon=$1/brood-daemon images=("${@:2}") key entry
  # The key has the program that writes the disk, since no list of its source files stays complete.
  key=$(digest "${images[@]##*/}" "$(declare -f build_data_disk)" "$daemon")
  entry=$(cached data-disk "$key" "the lab's data disk" build_data_disk "$daemon" "${images[@]}")
  echo "$entry/data.img"
}

# build_data_disk OUT DAEMON BASE-IMAGE [INTERPRETER-IMAGE]
build_data_disk() {
  local mounts=(--tmpfs /images --ro-bind "$3/oci" /images/base)
  (($# == 3)) || mounts+=(--ro-bind "$4/oci" /images/code-interpreter-v1)
  # Each build of the daemon makes one for each image. The newest few stay, for labs that are about to boot.
  find "$CACHE" -maxdepth 1 -name 'data-disk-*' -printf '%T@ %p\0' | sort -zrn | tail -zn +7 | cut -zd ' ' -f 2- |
    as_root xargs -0 rm -rf
  # shellcheck disable=SC2016 # The inner shell expands these.
  in_tools "${mounts[@]}" --chdir "$1" bash -euc '
    mkdir state
    for image in /images/*; do "$1" import state "${image##*/}" "oci:$image"; done
    {
      printf "%s\n" unused "0 0" "d--700 0 0" "state.db ---600 0 0 state/state.db" "images d--700 0 0"
      for image in state/images/*; do echo "${image##*/} ---600 0 0 $image"; done
      printf "%s\n" $ $
    } >proto
    truncate -s 32G data.img
    mkfs.xfs -q -m reflink=1 -l size=64m -p proto data.img
    rm -r state proto' - "$2"
}
