"""What travels between processes: datasets, frames, and the memory that frames lie in."""
