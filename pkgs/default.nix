pkgs: {
  base-image = pkgs.callPackage ./base-image.nix { };
  brood = pkgs.callPackage ./brood.nix { };
  brood-agent = pkgs.callPackage ./brood-agent.nix { };
  brood-roll-out = pkgs.callPackage ./brood-roll-out.nix { };
  code-interpreter-image = pkgs.callPackage ./code-interpreter-image.nix { };
  guest-kernel-minimal = pkgs.callPackage ./guest-kernel.nix { profile = "minimal"; };
  guest-kernel-full = pkgs.callPackage ./guest-kernel.nix { profile = "full"; };
}
