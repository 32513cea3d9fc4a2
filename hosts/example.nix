# An ordinary NixOS server that also runs brood.
{
  services.brood = {
    enable = true;
    settings.max_sandboxes = 200;
  };

  # Members of the group may use the API.
  users.users.operator = {
    isNormalUser = true;
    extraGroups = [ "brood" ];
  };

  nixpkgs.hostPlatform = "x86_64-linux";
  boot.loader.systemd-boot.enable = true;
  fileSystems."/" = {
    label = "root";
    # With reflinks, a sandbox's disk is cloned without copying.
    fsType = "xfs";
  };
  system.stateVersion = "26.05";
}
