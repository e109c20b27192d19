"""A folder for each question, with its function, its result and its findings."""
