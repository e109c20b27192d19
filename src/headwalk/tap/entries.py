from headwalk.tap.installing import follow_forward, follow_method, own_methods  # noqa: F401  # COMPAT
