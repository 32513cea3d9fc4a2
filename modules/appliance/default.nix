# A machine that does nothing but run brood. NixOS's own appliance profile is of no use here: it turns
# off Nix and switching, by which these hosts are updated.
{ config, lib, ... }:

{
  imports = [
    ../brood
    ./access.nix
    ./boot-disk.nix
    ./data.nix
    ./disk.nix
    ./host.nix
    ./options.nix
    ./settings.nix
    ./status.nix
    ./updates.nix
  ];

  services.brood = {
    enable = true;

    base.enable = lib.mkDefault true;
    codeInterpreter.enable = lib.mkDefault true;
    # A waiting member shares its snapshot's memory, and is promised only 8 MiB of its own.
    templates.base = lib.mkIf config.services.brood.base.enable { hot = lib.mkDefault 4; };
  };

  nixpkgs.hostPlatform = lib.mkDefault "x86_64-linux";
}
