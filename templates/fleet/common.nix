# What every host has.
{ pkgs, ... }:

{
  users.users.root.openssh.authorizedKeys.keyFiles = [ ./authorized_keys ];

  services.brood.templates.python = {
    packages = [
      pkgs.coreutils
      (pkgs.python3.withPackages (python: [ python.numpy ]))
    ];
    memoryMiB = 512;
    hot = 2;
  };

  system.stateVersion = "26.05";
}
