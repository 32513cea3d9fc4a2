# The command that runs one of this folder's scripts, with these packages and coreutils on its path.
pkgs: file: packages:

pkgs.lib.getExe (
  pkgs.writeShellApplication {
    name = "brood-${pkgs.lib.removeSuffix ".sh" (baseNameOf file)}";
    runtimeInputs = packages ++ [ pkgs.coreutils ];
    text = builtins.readFile file;
  }
)
