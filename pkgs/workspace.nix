# What the packages built from the Cargo workspace have in common.
lib: {
  inherit ((lib.importTOML ./brood/Cargo.toml).workspace.package) version;
  src = lib.fileset.toSource {
    root = ./brood;
    fileset = lib.fileset.unions [
      ./brood/Cargo.lock
      ./brood/Cargo.toml
      ./brood/crates
      ./brood/nftables
      ./brood/openapi.json
    ];
  };
  cargoLock.lockFile = ./brood/Cargo.lock;
  # As `./dev test unit` runs them: with overflow checks, and without compiling each crate optimised a second time.
  checkType = "debug";
}
