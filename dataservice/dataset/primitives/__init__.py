"""What a step works with while it runs: addresses, inputs, seeds, failures and the observer hook."""
