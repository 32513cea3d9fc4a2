{
  lib,
  rustPlatform,
  glibc,
}:

rustPlatform.buildRustPackage (
  import ./workspace.nix lib
  // {
    pname = "brood-agent";

    cargoBuildFlags = [ "--package=brood-agent" ];
    cargoTestFlags = [ "--package=brood-agent" ];

    # Static glibc, as in the lab. It is not a build input, because build scripts would link it too.
    env.RUSTFLAGS = "-C target-feature=+crt-static -L ${glibc.static}/lib";

    meta = {
      description = "PID 1 of every brood sandbox";
      mainProgram = "brood-agent";
      platforms = [ "x86_64-linux" ];
    };
  }
)
