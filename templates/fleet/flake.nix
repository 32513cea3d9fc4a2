{
  description = "A fleet of brood hosts";

  inputs = {
    # Point this at your clone of brood, or at where you cloned it from.
    brood.url = "git+file:///srv/brood";
    nixpkgs.follows = "brood/nixpkgs";
  };

  outputs =
    { brood, nixpkgs, ... }:
    let
      inherit (nixpkgs) lib;

      # Each file in hosts/ is a host of that name.
      names = map (lib.removeSuffix ".nix") (
        lib.filter (lib.hasSuffix ".nix") (lib.attrNames (builtins.readDir ./hosts))
      );
      hosts = lib.genAttrs names (
        name:
        lib.nixosSystem {
          modules = [
            brood.nixosModules.appliance
            ./common.nix
            ./hosts/${name}.nix
            {
              networking.hostName = name;
              nixpkgs.overlays = [ brood.overlays.default ];
            }
          ];
        }
      );
    in
    {
      # nixos-rebuild switch --flake .#NAME --target-host root@ADDRESS
      nixosConfigurations = hosts;

      # nix build .#NAME gives that host's disk image.
      packages.x86_64-linux = lib.mapAttrs (_: host: host.config.system.build.applianceImage) hosts;
    };
}
