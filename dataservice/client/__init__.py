"""The training program's side: loaders, their jobs and their epochs."""
