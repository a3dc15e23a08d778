"""Reads and writes .xlsx workbooks. The libraries are slow to import, so callers import late."""
