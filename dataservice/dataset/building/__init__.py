"""The rules for building a pipeline that reach beyond one step's arguments."""
