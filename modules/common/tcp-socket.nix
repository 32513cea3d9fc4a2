# The settings of a socket unit through which the daemon listens on TCP.
address: {
  ListenStream = address;
  # Sockets start before the network has its addresses.
  FreeBind = true;
  # Otherwise a client that vanishes in silence keeps its VM for ever.
  KeepAlive = true;
  KeepAliveTimeSec = 60;
  NoDelay = true;
}
