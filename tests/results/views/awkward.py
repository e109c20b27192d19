"""Texts that a page would mangle or run if it did not keep them as text."""

AWKWARD = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(1)>",
    "a\nb",
    "🦉",
    "שלום",
    "&amp;",
    "<!--",
    " {{ x }}",
    '\u202e"',
]
