"""What knows of PyTorch, JAX and the trainers built on them. Each is imported only where it is used."""
