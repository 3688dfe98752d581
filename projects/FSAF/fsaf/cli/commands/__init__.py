"""One module for each command, with a function `run` that takes the parsed arguments."""
