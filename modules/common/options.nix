# The kinds of option that the modules share.
lib:

let
  inherit (lib) mkOption types;
in
rec {
  optional =
    type: description:
    mkOption {
      type = types.nullOr type;
      default = null;
      inherit description;
    };

  flag =
    description:
    mkOption {
      type = types.bool;
      default = false;
      inherit description;
    };

  # The daemon holds the defaults, so that they stand in one place.
  setting = type: description: optional type "${description} Null leaves the daemon's default.";

  duration = types.strMatching "[1-9][0-9]{0,7}(ms|s|m|h)" // {
    description = "duration such as 500ms, 30s, 5m or 1h";
  };

  origin = types.strMatching "https?://[a-z0-9.-]*[a-z](:[0-9]{1,5})?" // {
    description = "URL with a lower-case name and no path";
  };

  port =
    default: description:
    mkOption {
      type = types.port;
      inherit default description;
    };

  listenAddress =
    default:
    mkOption {
      type = types.str;
      inherit default;
      description = "The address to listen on: an IPv4 one, or an IPv6 one in brackets.";
    };

  # Not a Nix path, which would be copied into the store.
  file =
    description:
    mkOption {
      type = types.str;
      inherit description;
    };
}
