"""The dispatcher: datasets, jobs, tasks and leases. It never runs user code and never touches elements."""
