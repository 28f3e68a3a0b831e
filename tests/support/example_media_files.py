"""Writers of the images, videos and sounds that examples read, by file name. Each takes the path."""

WRITERS = {}
