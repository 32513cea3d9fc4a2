{
  lib,
  installShellFiles,
  rustPlatform,
  stdenv,
}:

rustPlatform.buildRustPackage (
  import ./workspace.nix lib
  // {
    pname = "brood";

    cargoBuildFlags = [
      "--workspace"
      "--exclude=brood-agent"
    ];

    cargoTestFlags = [
      "--workspace"
      "--exclude=brood-agent"
      "--no-fail-fast"
    ];

    nativeBuildInputs = [ installShellFiles ];

    postInstall = ''
      install -D -m 644 -t $out/lib/systemd/system ${./brood/units}/*
      install -D -m 644 -t $out/share/brood ${./brood/prometheus}/*
      substituteInPlace $out/lib/systemd/system/*.service --replace-fail /usr/bin/ $out/bin/
    ''
    + lib.optionalString (stdenv.buildPlatform.canExecute stdenv.hostPlatform) ''
      for shell in bash fish zsh; do
        $out/bin/brood completions $shell >completions.$shell
        installShellCompletion --cmd brood --$shell completions.$shell
      done
      mkdir -p $out/share/man/man1
      $out/bin/brood man $out/share/man/man1
    '';

    meta = {
      description = "The brood CLI, daemon, zygote and network service, with their systemd units";
      mainProgram = "brood";
      platforms = [ "x86_64-linux" ];
    };
  }
)
