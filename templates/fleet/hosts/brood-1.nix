# Keeps a deeper pool, for bursts.
{
  services.brood.templates.python.parked = 16;
}
