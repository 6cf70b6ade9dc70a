"""The machine that is simulated: its description, its routes, and what moving bytes over it costs."""
