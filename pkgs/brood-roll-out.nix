{
  lib,
  writeShellApplication,
  bash,
  coreutils,
  gnused,
  nix,
  nixos-rebuild-ng,
  openssh,
  python3,
}:

writeShellApplication {
  name = "brood-roll-out";
  runtimeInputs = [
    bash
    coreutils
    gnused
    nixos-rebuild-ng
  ];
  text = ''
    # The operator's own Nix and SSH come first, since they understand the operator's settings.
    PATH=$PATH:${
      lib.makeBinPath [
        nix
        openssh
      ]
    }
    PYTHONPATH=${./brood-roll-out} exec ${python3.interpreter} -P -m brood_roll_out "$@"
  '';

  meta = {
    description = "Rolls an update through a fleet of brood hosts";
    platforms = lib.platforms.linux;
  };
}
