"""The formats that XTuner and the original (predict_redis.py) defined.

Their behaviour is frozen.
"""
