"""Any edits, against any metric."""
