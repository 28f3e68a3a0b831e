"""The fuzzer behind fuzz/run."""
