# shellcheck shell=bash disable=SC2154
# `./dev fuzz`. The corpus and the inputs that failed are kept in the cache.

cargo_fuzz_version=0.13.2

# It only starts other programs, so it is not worth optimising.
install_cargo_fuzz() {
  CARGO_TARGET_DIR=$1/build CARGO_PROFILE_DEV_DEBUG=false \
    cargo install --debug --locked --root "$1" "cargo-fuzz@$cargo_fuzz_version"
  rm -r "$1/build"
}

# fuzz [TARGET] [SECONDS]: all targets in turn, or one, for that long each.
fuzz() {
  local crate=$repo/pkgs/brood/fuzz seconds=60 known names name argument
  mapfile -t known < <(basename -s .rs "$crate"/targets/*.rs)
  names=("${known[@]}")
  for argument; do
    if [[ $argument == [1-9]*([0-9]) ]]; then
      seconds=$argument
    elif [[ -f $crate/targets/$argument.rs ]]; then
      names=("$argument")
    else
      die "fuzz takes a number of seconds and one of these targets, not $argument: ${known[*]}"
    fi
  done

  export RUSTUP_AUTO_INSTALL=0
  install_host_packages
  # This also fails on a stale lock file, which cargo-fuzz would rewrite.
  cargo_in_workspace fetch --quiet --locked --manifest-path fuzz/Cargo.toml
  PATH=$(cached cargo-fuzz "$cargo_fuzz_version" 'cargo-fuzz, about 1 minute' install_cargo_fuzz)/bin:$PATH
  for name in "${names[@]}"; do
    local kept=$cache/fuzz/$name
    mkdir -p "$kept"/{corpus,failures}
    say "fuzzing $name for $seconds s (log: $kept/log)"
    # Sanitizers need nightly Rust. Earlier failures are tried first, as part of the corpus.
    cargo_in_workspace fuzz run --sanitizer none --target-dir "$cache/fuzz-target" "$name" "$kept"/{corpus,failures} -- \
      -max_total_time="$seconds" -max_len=1024 -len_control=0 -timeout=10 \
      -artifact_prefix="$kept/failures/" >"$kept/log" 2>&1 </dev/null || {
      grep -A 3 'panicked at' "$kept/log" >&2 || tail -n 40 "$kept/log" >&2
      die "the fuzz target $name failed; any input that did it is in $kept/failures"
    }
    say "$(grep -E '^#[0-9]+\s+DONE' "$kept/log")"
  done
}
