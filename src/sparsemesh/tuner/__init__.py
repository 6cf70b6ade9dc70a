"""The offline tuner. `search`, `race` and `ranks` serve any op; `moe` and `layers` put the MoE layer to them."""
