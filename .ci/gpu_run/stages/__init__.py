"""Each stage works out what the records lack, and yields each result as it finishes."""
