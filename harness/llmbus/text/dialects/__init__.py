"""Tool call dialects: how each model writes its calls, and how those are parsed.

Read `dialect.py` first, and then `finding.py`, which chooses a model's dialect.
"""
