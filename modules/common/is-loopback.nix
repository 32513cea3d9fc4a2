# Whether only this machine can reach a socket at the address.
address: builtins.match "127[.][0-9.]+|[[]::1]" address != null
