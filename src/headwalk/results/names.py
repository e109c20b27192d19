"""How a key's companions are named in `Report.data`."""

STDERR = "_stderr"
COUNT = "_count"
PER_INPUT = "_per_input"
SAMPLING_ERROR = "_sampling_error"
RESERVED = (STDERR, COUNT, PER_INPUT, SAMPLING_ERROR)
