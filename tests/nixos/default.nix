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

  # Nix keeps all that a flake's outputs refer to, and each machine takes about half a GiB. So that `nix flake check`
  # fits in memory, a test's paths come from an evaluation of their own, of which nothing else stays.
  pathsOf =
    test:
    let
      paths = { inherit (test) drvPath outPath; };
    in
    lib.deepSeq paths paths;
in
lib.mapAttrs' (
  file: _:
  let
    name = lib.removeSuffix ".nix" file;
    test = run name ./cases/${file};
    paths = pathsOf (test false);
  in
  lib.nameValuePair "nixos-${name}" (
    test false
    // {
      inherit (paths) drvPath outPath;
      emulated = test true;
    }
  )
) (builtins.readDir ./cases)
