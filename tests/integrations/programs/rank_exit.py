"""Ends a rank that has a gloo process group."""

import os
import sys

import torch


def end_rank():
    """Destroys the process group. With a torch that may deadlock there, ends the process instead.

    Before torch 2.8, the group's destructor holds the GIL while it joins gloo's threads. One of those threads may still
    need the GIL to free the tensors of the last collective. See https://github.com/pytorch/pytorch/pull/154976.
    """
    if torch.__version__ < "2.8":
        sys.stdout.flush()
        os._exit(0)
    torch.distributed.destroy_process_group()
