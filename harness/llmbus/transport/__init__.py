"""How requests reach a worker and replies leave it: by the durable queue, or by pub/sub.

Both transports hand the worker a `Delivery` (delivery.py), so the rest of the worker does not know
which one a request came by. queue.py and exchange.lua are the queue, and pubsub.py is pub/sub.
"""
