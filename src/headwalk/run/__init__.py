"""The one loop over a data set, with its accumulator, checkpoints and processes."""
