"""The kinds of step. A new step is one subclass of `Step` here, and one method of `Dataset`."""
