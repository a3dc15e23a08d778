"""What workers, clients and gateways share of Redis: its keys, connections, and checks of it."""
