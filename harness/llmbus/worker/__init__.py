"""A worker serves one model's requests. `service.py` wires it up; read `handler.py` first."""
