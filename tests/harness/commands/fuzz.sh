# shellcheck shell=bash
# `./dev fuzz`. The corpus and the inputs that failed are kept in the cache.

# install_cargo_fuzz OUT VERSION: the tool only starts other programs, so it is not worth optimising.
install_cargo_fuzz() {
  CARGO_TARGET_DIR=$1/build CARGO_PROFILE_DEV_DEBUG=false \
    cargo install --debug --locked --root "$1" "cargo-fuzz@$2"
  rm -r "$1/build"
}

# dev_fuzz [TARGET] [SECONDS]: fuzzes all targets in turn, or one, for that long each.
dev_fuzz() {
  local crate=$REPO/pkgs/brood/fuzz seconds=60 known names name argument version=0.13.2 cargo_fuzz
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
  # This also fails on a stale lock file, which cargo-fuzz would rewrite.
  cargo_in_workspace fetch --quiet --locked --manifest-path fuzz/Cargo.toml
  cargo_fuzz=$(cached cargo-fuzz "$version" 'cargo-fuzz, about 1 minute' install_cargo_fuzz "$version")
  PATH=$cargo_fuzz/bin:$PATH
  for name in "${names[@]}"; do
    local kept=$CACHE/fuzz/$name
    mkdir -p "$kept"/{corpus,failures}
    say "fuzzing $name for $seconds s (log: $kept/log)"
    # Sanitizers need nightly Rust. Earlier failures are tried first, as part of the corpus.
    cargo_in_workspace fuzz run --sanitizer none --target-dir "$CACHE/fuzz-target" "$name" "$kept"/{corpus,failures} -- \
      -max_total_time="$seconds" -max_len=1024 -len_control=0 -timeout=10 \
      -artifact_prefix="$kept/failures/" >"$kept/log" 2>&1 </dev/null || {
      grep -A 3 'panicked at' "$kept/log" >&2 || tail -n 40 "$kept/log" >&2
      die "the fuzz target $name failed; any input that did it is in $kept/failures"
    }
    say "$(grep -E '^#[0-9]+\s+DONE' "$kept/log")"
  done
}
