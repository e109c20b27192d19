"""Each head's attention as one kernel that serves inputs of any size."""
