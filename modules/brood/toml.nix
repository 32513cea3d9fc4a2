# Renders the daemon's configuration without a build, so that evaluation alone can read it. Nulls are
# left out.
lib: settings: templates:

let
  # A JSON string is a TOML string, except that TOML forbids a bare DEL.
  scalar =
    value:
    lib.replaceStrings [ (builtins.fromJSON ''"\u007f"'') ] [ "\\u007f" ] (builtins.toJSON value);

  inline = lib.concatMapAttrsStringSep ", " (name: value: "${scalar name} = ${scalar value}");

  lines = lib.concatMapAttrsStringSep "" (
    key: value:
    lib.optionalString (value != null && value != { })
      "${key} = ${if lib.isAttrs value then "{ ${inline value} }" else scalar value}\n"
  );
in
lines settings
+ lib.concatMapAttrsStringSep "" (
  name: keys: "\n[templates.${scalar name}]\n${lines keys}"
) templates
