"""What every op stands on: devices, the choice of a backend, operators, argument checks, groups and files."""
