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

      hosts = lib.mapAttrs (
        name: _:
        lib.nixosSystem {
          modules = [
            brood.nixosModules.appliance
            ./common.nix
            {
              networking.hostName = name;
              nixpkgs.overlays = [ brood.overlays.default ];
            }
          ]
          ++ lib.filter lib.pathExists [ ./hosts/${name}.nix ];
        }
      ) (import ./fleet.nix).hosts;

      gateway = lib.nixosSystem {
        modules = [
          brood.nixosModules.gateway
          brood.nixosModules.monitoring
          ./gateway.nix
        ];
      };
    in
    {
      # nixos-rebuild switch --flake .#NAME --target-host root@ADDRESS
      nixosConfigurations = hosts // {
        inherit gateway;
      };

      # nix run .#roll-out updates the hosts, a canary first.
      apps.x86_64-linux = { inherit (brood.apps.x86_64-linux) roll-out; };

      # nix build .#NAME gives that host's disk image.
      packages.x86_64-linux = lib.mapAttrs (_: host: host.config.system.build.applianceImage) hosts;
    };
}
