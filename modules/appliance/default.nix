# A machine that does nothing but run brood. NixOS's own appliance profile is of no use here: it turns
# off Nix and switching, by which these hosts are updated.
{ lib, pkgs, ... }:

{
  imports = [
    ../brood
    ./access.nix
    ./boot-disk.nix
    ./disk.nix
    ./host.nix
    ./options.nix
    ./updates.nix
  ];

  services.brood = {
    enable = true;

    # It is in the system's closure, so a host runs commands before it has ever seen a network.
    templates.base =
      { config, ... }:
      {
        packages = lib.mkIf (config.image == null && config.registry == null && config.pull == null) (
          lib.mkDefault [
            pkgs.bashInteractive
            pkgs.coreutils
            pkgs.curl
            pkgs.findutils
            pkgs.gnugrep
            pkgs.gnused
            pkgs.gnutar
            pkgs.gzip
            pkgs.procps
            pkgs.python3
          ]
        );
        hot = lib.mkDefault 4;
      };
  };

  nixpkgs.hostPlatform = lib.mkDefault "x86_64-linux";
}
