# Renders the daemon's configuration without a build, so that evaluation alone can read it. Nulls are
# left out.
lib: settings: templates:

let
  # A JSON string is a TOML string, except that TOML forbids a bare DEL.
  scalar =
    value:
    lib.replaceStrings [ (builtins.fromJSON ''"\u007f"'') ] [ "\\u007f" ] (builtins.toJSON value);

  present = lib.filterAttrs (_: value: value != null && (lib.isAttrs value -> present value != { }));

  render =
    value:
    if lib.isAttrs value then
      "{ ${
        lib.concatMapAttrsStringSep ", " (name: it: "${scalar name} = ${scalar it}") (present value)
      } }"
    else
      scalar value;

  lines =
    keys: lib.concatMapAttrsStringSep "" (key: value: "${key} = ${render value}\n") (present keys);
in
lines settings
+ lib.concatMapAttrsStringSep "" (
  name: keys: "\n[templates.${scalar name}]\n${lines keys}"
) templates
