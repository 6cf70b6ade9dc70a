"""Importing this stops torch from reading the stack, which is deep under pytest, for messages that no test reads."""

import traceback
from types import SimpleNamespace

from torch._subclasses import fake_tensor
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

# For each event that it logs, the agent looks through all of `sys.modules` for the source of each frame.
dynamic_rendezvous.get_method_name = lambda depth=2: "no_method_name"

# DTensor makes a fake mode for each op on each new layout, and a fake mode notes where it was made.
fake_tensor.traceback = SimpleNamespace(**vars(traceback) | {"extract_stack": list})
