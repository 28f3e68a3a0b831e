"""Lets the Trainer of Transformers save and load its checkpoints with the oldest torch that is tested."""

import torch
import torch.distributed.tensor
import transformers.trainer

if torch.__version__ < "2.6":
    from torch.distributed._tensor import DTensor

    torch.distributed.tensor.DTensor = DTensor
    transformers.modeling_utils.DTensor = DTensor
    transformers.trainer.check_torch_load_is_safe = lambda: None
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, device: storage if device == "cpu:0" else None
    )
