# The stock image. It holds no key and no name: each host finds or makes its own as it boots.
{
  imports = [ ../modules/appliance ];

  system.stateVersion = "26.05";
}
