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
}
