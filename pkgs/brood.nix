{ lib, rustPlatform }:

rustPlatform.buildRustPackage (
  import ./workspace.nix lib
  // {
    pname = "brood";

    cargoBuildFlags = [
      "--workspace"
      "--exclude=brood-agent"
    ];

    postInstall = ''
      install -D -m 644 -t $out/lib/systemd/system ${./brood/units}/*
      install -D -m 644 ${./brood/prometheus/alerts.yml} $out/share/brood/alerts.yml
      substituteInPlace $out/lib/systemd/system/*.service --replace-fail /usr/bin/ $out/bin/
    '';

    meta = {
      description = "The brood CLI, daemon and zygote, with their systemd units";
      mainProgram = "brood";
      platforms = [ "x86_64-linux" ];
    };
  }
)
