"""Starts a script on two ranks."""

import sys


def torchrun(script, *arguments):
    """A program for `run_offline`, where the default port is free. The ranks' output goes to the file "output"."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return f"""
        import os, subprocess

        variables = os.environ | {{"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}}
        with open("output", "w") as output:
            subprocess.run({[*launcher, *map(str, (script, *arguments))]!r}, stdout=output, env=variables, check=True)
    """
