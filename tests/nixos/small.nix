# The appliance with a small `base` and no code interpreter, which boots and switches much sooner under emulation.
{ pkgs, ... }:

{
  services.brood = {
    codeInterpreter.enable = false;
    templates.base.packages = [ pkgs.coreutils ];
  };
}
