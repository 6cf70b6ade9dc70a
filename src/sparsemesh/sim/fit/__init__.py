"""Making a topology from the measured times of collectives."""
