"""Writers of the records, tables and arrays that examples read, by file name. Each takes the path."""

WRITERS = {}
