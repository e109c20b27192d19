"""From what users have, such as files, strings, token ids, images and data sets, to batches that a model takes.

There are three steps. `inputs.py` splits whatever was passed into single inputs, `processing.py` turns each of those
into tensors, and `batches.py` groups them. A batch that is made of tensors already skips the second step. `files/`
reads inputs from disk, for the command line.
"""
