"""What a result shows, in sentences. Each is worked out from its arrays, so it survives saving and merging.

A sentence may always give a mean. It calls a thing clear, a sink or a change only where the intervals bear that out.
"""
