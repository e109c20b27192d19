"""From what users have, such as files, strings, token ids and data sets, to batches that a model takes."""
