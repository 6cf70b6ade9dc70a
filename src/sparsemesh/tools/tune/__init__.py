"""The offline tuner. `search`, `race`, `turns` and `ranks` serve any op, and the other modules make each op's jobs."""
