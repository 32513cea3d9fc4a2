{
  description = "Fresh microVMs for untrusted code, from socket-activated warm pools";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

  outputs =
    { self, nixpkgs }:
    let
      inherit (nixpkgs) lib;
      system = "x86_64-linux";
      pkgs = nixpkgs.legacyPackages.${system};
      packages = import ./pkgs pkgs;

      host =
        file:
        lib.nixosSystem {
          modules = [
            self.nixosModules.default
            file
          ];
        };

      fleet = (import ./templates/fleet/flake.nix).outputs {
        inherit nixpkgs;
        brood = self;
      };

      systemsOf =
        name: flake:
        pkgs.linkFarm name (
          lib.mapAttrs (_: machine: machine.config.system.build.toplevel) flake.nixosConfigurations
        );
    in
    {
      packages.${system} = packages // {
        default = packages.brood;
        appliance = self.nixosConfigurations.appliance.config.system.build.applianceImage;
        installer = self.nixosConfigurations.appliance.config.system.build.applianceInstaller;
      };

      apps.${system} = {
        bench = {
          type = "app";
          program = lib.getExe (pkgs.callPackage ./pkgs/bench.nix { inherit (packages) brood; });
          meta.description = "Measures the brood host that it runs on, beside Firecracker if given its binary";
        };
        roll-out = {
          type = "app";
          program = lib.getExe packages.brood-roll-out;
          meta = { inherit (packages.brood-roll-out.meta) description; };
        };
      };

      overlays.default = final: _: import ./pkgs final;

      nixosModules = {
        default = ./modules/brood;
        appliance = ./modules/appliance;
        gateway = ./modules/gateway;
        monitoring = ./modules/monitoring;
      };

      nixosConfigurations = lib.mapAttrs' (
        file: _: lib.nameValuePair (lib.removeSuffix ".nix" file) (host ./hosts/${file})
      ) (builtins.readDir ./hosts);

      templates.fleet = {
        path = ./templates/fleet;
        description = "Two brood appliances behind a gateway, with monitoring and rolling updates";
      };

      lib.optionsMarkdown = import ./modules/reference.nix lib;

      checks.${system} =
        packages
        // import ./tests/nixos self pkgs
        // {
          hosts = systemsOf "brood-hosts" self;
          fleet = systemsOf "brood-fleet" fleet;
          option-reference = pkgs.testers.testEqualContents {
            assertion = "docs/reference/options.md is lib.optionsMarkdown";
            expected = pkgs.writeText "options.md" self.lib.optionsMarkdown;
            actual = pkgs.writeText "options.md" (builtins.readFile ./docs/reference/options.md);
          };
        };

      devShells.${system}.default = pkgs.mkShell {
        inputsFrom = [ packages.brood ];
        packages = [
          pkgs.clippy
          pkgs.e2fsprogs
          pkgs.erofs-utils
          pkgs.rustfmt
        ];
      };

      formatter.${system} = pkgs.nixfmt-tree.override { nixfmtPackage = pkgs.nixfmt-rs; };
    };
}
