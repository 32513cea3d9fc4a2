# What the roll-out needs of one machine's configuration, or null if it is not part of the fleet.
config:

let
  brood = config.services.brood or { };
  isHost = brood.enable or false;
  isGateway = config.services.brood-gateway.enable or false;

  declared = builtins.filter (name: brood.templates.${name}.enable) (
    builtins.attrNames brood.templates
  );
  # A template made of packages always has /bin/sh.
  withShell = builtins.filter (name: brood.templates.${name}.packages != null) declared;
  preferred = builtins.filter (name: name != null) [ (brood.appliance.healthTemplate or null) ];
in
if isHost || isGateway then
  {
    inherit isHost isGateway;
    derivation = config.system.build.toplevel.drvPath;
    address =
      if isHost && brood.fleet.enable or false then
        brood.fleet.hosts.${brood.fleet.name}.address
      else
        config.services.brood-gateway.rollOutAddress or null;
    templates = if isHost then preferred ++ withShell ++ declared else [ ];
  }
else
  null
