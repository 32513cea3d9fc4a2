# A program and a wheel that must not say where their libraries are, as if they had been built on another system.
{ python3, runCommandCC }:

runCommandCC "brood-test-ordinary"
  {
    nativeBuildInputs = [ python3 ];
    env = {
      NIX_DONT_SET_RPATH = "1";
      NIX_NO_SELF_RPATH = "1";
    };
    allowedReferences = [ ];
  }
  ''
    bash ${../fixtures}/ordinary.sh $out
  ''
