# Each file in cases/ is a NixOS test. They need a builder with nested KVM.
flake: pkgs:

let
  inherit (pkgs) lib;

  run =
    name: file:
    pkgs.testers.runNixOSTest {
      name = "brood-${name}";
      imports = [
        ./runner.nix
        file
      ];
      _module.args = { inherit flake; };
    };
in
lib.mapAttrs' (
  file: _:
  let
    name = lib.removeSuffix ".nix" file;
  in
  lib.nameValuePair "nixos-${name}" (run name ./cases/${file})
) (builtins.readDir ./cases)
