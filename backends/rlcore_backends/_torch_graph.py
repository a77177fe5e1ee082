"""What only `torch.compile` needs. Importing this loads dynamo, which takes over a second."""

import torch

from . import _torch_autograd

# If dynamo traced into the function, compiling `torch.func.grad` of it would give zeros.
first_order = torch.compiler.allow_in_graph(_torch_autograd.first_order)
