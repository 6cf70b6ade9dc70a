"""The tools folder of the toy op, which one line in the registry makes known to every command and to the simulator."""
