# Each file in cases/ is a NixOS test. They need a builder with nested KVM, but for their attribute `emulated`.
flake: pkgs:

let
  inherit (pkgs) lib;

  run =
    name: file: emulated:
    pkgs.testers.runNixOSTest {
      inherit emulated;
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
    test = run name ./cases/${file};
  in
  lib.nameValuePair "nixos-${name}" (test false // { emulated = test true; })
) (builtins.readDir ./cases)
