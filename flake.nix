{
  description = "Fresh microVMs for untrusted code, from socket-activated warm pools";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

  outputs =
    { self, nixpkgs }:
    let
      system = "x86_64-linux";
      pkgs = nixpkgs.legacyPackages.${system};
      packages = import ./pkgs pkgs;
    in
    {
      packages.${system} = packages // {
        default = packages.brood;
      };

      overlays.default = final: _: import ./pkgs final;

      nixosModules.default = ./modules/brood;

      nixosConfigurations.example = nixpkgs.lib.nixosSystem {
        modules = [
          self.nixosModules.default
          ./hosts/example.nix
        ];
      };

      checks.${system} = packages;

      devShells.${system}.default = pkgs.mkShell {
        inputsFrom = [ packages.brood ];
        packages = [
          pkgs.clippy
          pkgs.rustfmt
        ];
      };
    };
}
