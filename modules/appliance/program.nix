# The package of `brood-appliance`, which most of the appliance's own units run.
pkgs: pkgs.callPackage ../../pkgs/brood-appliance.nix { }
